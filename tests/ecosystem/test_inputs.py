"""A loaded model gives the same answers, whatever holds the images."""

import json
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from data_shards import DataError, open_images, pack
from data_shards.holding import pack_held
from trainer.commands.cli import main
from trainer.prediction.answers import as_odds


def probabilities(answers):
    return np.array([[*answer.probabilities.values()] for answer in answers])


def test_every_kind_of_holder_gives_the_answers_of_the_files(model, task, files, pixels, hugging_face_set):
    tensors = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    holders = {
        "folder": task / "test",
        "array of paths": np.array(list(map(str, files))),
        "column": pd.Series(files, index=range(100, 100 + len(files))),
        "frame": pd.DataFrame({"size": 1, "path": files}),
        "generator": map(Image.open, files),
        "bytes": [file.read_bytes() for file in files],
        "batch": pixels,
        "floats": pixels / 255,
        "whole numbers": pixels.astype(int),
        "tensor": tensors / 255,
        "tensor set": torch.utils.data.TensorDataset(tensors, torch.zeros(len(files))),
        "image folder": ImageFolder(task / "test", ToTensor()),
        "hugging face": hugging_face_set,
        "hugging face as torch": hugging_face_set.with_format("torch"),
        "hugging face column": hugging_face_set["photo"],
        "hugging face stream": hugging_face_set.to_iterable_dataset(),
    }
    expected = probabilities(model.predict(files))
    assert len(np.unique(expected, axis=0)) == len(files)
    for name, images in holders.items():
        np.testing.assert_array_equal(probabilities(model.predict(images)), expected, err_msg=name)
    for one in (pixels[0], tensors[0], Image.open(files[0])):
        np.testing.assert_allclose(probabilities(model.predict(one)), expected[:1], atol=1e-5)
    assert len(model.predict(pixels[..., 0])) == len(files) and len(model.predict(pixels[0, ..., 0])) == 1


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (torch.full((2, 3, 8, 8), -1.2), "without normalising"),
        (np.full((2, 8, 8, 3), 200.0), "from 0 to 1"),
        (np.full((2, 8, 8, 3), np.nan), "nan"),
        (np.zeros((2, 8, 8, 7)), "1, 3 or 4 channels"),
        ([3], "image 0: A value of type int"),
        (None, "holds no images"),
        ([b"text"], "image 0: not an image"),
    ],
)
def test_what_is_no_image_is_refused_with_the_cause(model, images, cause):
    with pytest.raises(DataError, match=cause):
        model.predict(images)


def test_data_sets_are_scored_by_their_class_names(model, task, hugging_face_set):
    expected = model.evaluate(task / "test")["class_accuracy"]
    shuffled = torch.utils.data.Subset(ImageFolder(task / "test"), list(range(21, -1, -1)))
    assert model.evaluate(hugging_face_set)["class_accuracy"] == model.evaluate(shuffled)["class_accuracy"] == expected
    with pytest.raises(DataError, match="splits 'test'"):
        model.predict(datasets.DatasetDict(test=hugging_face_set))


def test_saved_data_sets_keep_their_classes_and_splits(files, hugging_face_set, tmp_path):
    datasets.DatasetDict(train=hugging_face_set.select(range(5)), test=hugging_face_set).save_to_disk(
        tmp_path / "saved", num_shards={"train": 1, "test": 2}
    )
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"more": 1})  # leaves caches there
    images = open_images(f"{tmp_path}/saved:test")
    assert images.class_names == ("two", "zero", "three", "one")
    found = {images.read(row): images.class_names[label] for row, label in enumerate(images.labels)}
    assert len(images) == len(files) and found == {file.read_bytes(): file.parent.name for file in files}
    with pytest.raises(DataError, match="splits 'test', 'train'"):
        open_images(tmp_path / "saved")


def test_archives_and_tables_are_predicted_as_their_files_are(model, task, files, hugging_face_set, tmp_path):
    hugging_face_set.to_parquet(tmp_path / "set.parquet")
    hugging_face_set.save_to_disk(tmp_path / "saved")
    pack(task / "test", tmp_path / "shards")
    archives = [shutil.make_archive(tmp_path / "set", kind, task / "test") for kind in ("zip", "gztar")]
    (tmp_path / "list.txt").write_text("".join(f"{file} 0\n" for file in files))

    def by_file(images):
        frame = model.frame(images)
        return frame.set_index(frame.pop("path").str.rpartition("/")[2]).sort_index()

    for given in (*archives, *(tmp_path / name for name in ("set.parquet", "saved", "shards", "list.txt"))):
        pd.testing.assert_frame_equal(by_file(given), by_file(files), atol=1e-5, obj=str(given))


def test_embeddings_are_the_backbones_own(model, files, dinov2):
    import transformers

    inputs = torch.cat([model.pixels(file) for file in files])
    inputs = (inputs - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[
        :, None, None
    ]
    tokens = transformers.AutoModel.from_pretrained(dinov2)(inputs).last_hidden_state[:, 0].detach()
    embeddings = torch.from_numpy(model.embed(files))
    torch.testing.assert_close(embeddings.norm(dim=1), torch.ones(len(files)))
    assert torch.cosine_similarity(embeddings[:, :32], tokens).min() > 0.999


def test_many_explanations_equal_each_alone_and_draw_themselves(model, files, tmp_path):
    many = model.explain(files[:10])
    for together, alone in zip(many, map(model.explain, files[:10]), strict=True):
        assert together.label == alone.label and together.contributions == pytest.approx(alone.contributions, abs=1e-4)
    frame = many.frame()
    np.testing.assert_allclose(
        frame[[*model.concept_names]].sum(axis=1), [one.logit - one.bias for one in many], atol=1e-4
    )
    assert many._repr_html_().count("<img") == 8 and "first 8 of 10" in many._repr_html_()
    page = model.explain(shutil.copy(files[0], tmp_path / '"><b>.png'))._repr_html_()
    assert "&#34;&gt;&lt;b&gt;.png" in page and '"><b>.png' not in page


def test_the_terminal_shows_tables_and_programs_get_json(model, files, capsys):
    def output(*words):
        assert main([words[0], str(model.run_dir), *map(str, words[1:])]) == 0
        return capsys.readouterr().out

    explanation = model.explain(files[0])
    title, _, *rows = output("explain", files[0]).splitlines()
    assert title == f"{files[0]}: {explanation.label} ({explanation.confidence:.1%})"
    largest = sorted(explanation.effects.items(), key=lambda pair: -abs(pair[1]))[:6]
    for row, (name, effect) in zip(rows[:6], sorted(largest, key=lambda pair: -pair[1]), strict=True):
        assert row.lstrip().startswith(name if explanation.concepts[name] >= 0.5 else f"no {name}")
        assert as_odds(effect) in row
    assert [one["path"] for one in json.loads(output("explain", files[0].parent, "--json"))] == [
        str(file) for file in files if file.parent == files[0].parent
    ]
    after, text = model.intervene(files[0], {"round": 1}), output("intervene", files[0], "round=yes")
    assert f"{after.label} ({after.confidence:.1%})" in text and "present (100%)" in text and "straight" not in text


def test_the_predict_command_takes_an_archive(model, task, files, tmp_path):
    archive = shutil.make_archive(tmp_path / "set", "zip", task / "test")
    assert main(["predict", str(model.run_dir), archive, "--out", str(tmp_path / "out.csv")]) == 0
    written, expected = pd.read_csv(tmp_path / "out.csv"), model.frame(files)
    assert written["path"].tolist() == [f"{archive}/{file.relative_to(task / 'test')}" for file in files]
    pd.testing.assert_frame_equal(written.iloc[:, 1:], expected.iloc[:, 1:], atol=1e-5)
    assert main(["predict", str(model.run_dir), archive, "--out", archive]) == 2


def test_16_bit_arrays_share_one_scale_as_files_do():
    ramp = np.arange(64, dtype=np.uint16).reshape(8, 8)
    images = open_images(pack_held(np.stack([ramp * 16, ramp * 65])))
    assert sorted(np.asarray(images.image(row)).max() for row in range(2)) == [round(1008 / 4095 * 255), 255]


def test_an_array_is_located_as_its_file_is(model, files, pixels, tmp_path):
    model.locate(files[0], tmp_path / "file.png")
    model.locate(pixels[0], tmp_path / "array.png")
    assert (tmp_path / "file.png").read_bytes() == (tmp_path / "array.png").read_bytes()
