"""Data as public sets, scanners and tools leave it: read rightly, or refused where it has two readings."""

import io
import json
import logging
import sys
import tarfile
import zipfile
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageOps

from data_shards import DataError, Layout, open_images
from data_shards.sources.concept_table import read_concept_table


@pytest.fixture(autouse=True)
def notices(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("data_shards"), "propagate", True)
    caplog.set_level(logging.INFO, "data_shards")


@pytest.fixture
def classes(contents):
    return lambda images: {name: label for name, (label, _) in contents(images).items()}


@pytest.fixture
def reported(real_data):
    if not (folder := real_data.parent / "faults" / "inputs").is_dir():
        pytest.skip("the inputs shaped after public reports are absent")
    for library in ("pydicom", "pillow_heif", "pyarrow", "openpyxl"):
        pytest.importorskip(library)
    return folder


RED, GREEN, BLUE = (200, 40, 40), (40, 200, 40), (40, 40, 200)
FRUIT = {"plum": (2, RED), "lime": (2, GREEN)}
TILES = {"clay": (1, RED), "grass": (1, GREEN)}
REPORTED = {
    "awa2/Animals": {"heron": (2, None), "marsh+vole": (2, None), "sand+cat": (2, None)},
    "dicom/scans": {"clear": (2, None), "cloudy": (2, None)},
    "dicom/scans.csv": {"clear": (2, None), "cloudy": (2, None)},
    "excel/table.xlsx": {"pêche": (2, None), "mûre": (2, None)},
    "excel/ansi.csv": "line 2: not UTF-8",
    "geotiff_multiband/bands3": TILES,
    "geotiff_multiband/bands13": "13 bands; keep one for grey or three",
    "geotiff_multiband/bands13_8bit": "13 bands; keep one for grey or three",
    "geotiff_nir_alpha/tiles": TILES,
    "heic/photos": FRUIT,
    "hf_parquet/fruit": FRUIT,
    "hf_parquet/fruit/data/train-00000-of-00001.parquet": FRUIT,
    "img2dataset_field/tars": FRUIT,
    "masks_beside_images/scans": {"benign": (2, None), "malignant": (2, None)},
    "multipage_tiff/cells": {"green_marker": (1, GREEN), "blue_marker": (1, BLUE)},
    "sibling_image_folder/dogs/labels.csv": {"moor_hound": (2, None), "dune_pug": (2, None)},
    "sibling_image_folder/cams_v2.0/metadata.csv:train": {"0": (2, None), "1": (2, None)},
    "sibling_image_folder/lesions/LES_2019_Training_GroundTruth.csv": dict.fromkeys(("MEL", "NV", "BCC"), (2, None)),
    "split_folders/scenes": "splits 'seg_test', 'seg_train', not classes: 'lime', 'plum'",
    "split_folders/food": "splits 'evaluation', 'training', 'validation', not classes",
    "split_folders/with_dev": "splits 'dev', 'test', 'train', not classes",
    "wilds_camelyon/slides_v1.0": r"metadata\.csv.*no column holds image paths",
    "zip/photos.zip": FRUIT,
}


@pytest.mark.parametrize("spec", REPORTED)
def test_inputs_shaped_after_public_reports(reported, spec):
    if isinstance(expected := REPORTED[spec], str):
        with pytest.raises(DataError, match=expected):
            open_images(spec, root=reported)
        return
    images = open_images(spec, root=reported)
    names = [images.class_names[label] for label in images.labels]
    assert Counter(names) == {name: count for name, (count, _) in expected.items()}
    for row, name in enumerate(names):
        if colour := expected[name][1]:
            is_jpeg = images.read(row).startswith(b"\xff\xd8")
            assert images.image(row).getpixel((12, 12)) == pytest.approx(colour, abs=8 if is_jpeg else 1)


def test_every_column_of_the_blood_cells_table_is_a_concept(real_data):
    if not (folder := real_data / "far" / "blood_cells").is_dir():
        pytest.skip("the blood cells are absent")
    concepts = read_concept_table(folder / "barcelona_concepts.csv").concepts
    assert len(set(concepts.groups)) == 11 and {"cell_size::big", "granularity"} <= set(concepts.names)


def tree(tops, below=("",), files=("a.png", "b.png")):
    return [f"{top}/{inner}{file}" for top in tops for inner in below for file in files]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (tree(["lernen", "pruefen"], ["cat/", "dog/"]), "splits 'lernen', 'pruefen', not classes: 'cat', 'dog'"),
        (tree(["a/a", "b/b"], ["cat/", "dog/"]) + tree(["c/c"]), "splits 'a', 'b', 'c', not classes"),
        (tree(["8863", "8864"], ["0/", "1/"]), "not classes: '0', '1'"),
        (tree(["train_images", "test_images"]), "splits 'test_images', 'train_images'"),
        (tree(["train", "test", "extra"]), "splits"),
        (tree(["patient_01", "patient_02"]), "patients or batches"),
        (tree(["images_001/images", "images_002/images"]), "patients or batches"),
        (["00000/000000000.jpg", "00000/000000001.jpg", "00001/000010000.jpg"], "patients or batches"),
        (["00000/00000.png", "01000/01000.png", "01000/01001.png"], "patients or batches"),
        ([f"{chr(97 + i)}x/scan.png" for i in range(20)], "patients or batches"),
        (tree(["lernen"], ["cat/", "dog/"]) + tree(["rest"]), "only 'lernen' has folders of its own"),
        (tree(["train", "holdout"]), "splits"),
        (tree(["sub-00", "sub-01", "sub-02"]), "patients or batches"),
        (tree(["P003", "P017", "P120"]), "patients or batches"),
        (tree(["100CANON", "101CANON", "102CANON"]), "patients or batches"),
        (tree(["2024-03-01", "2024-03-09 beach"]), "patients or batches"),
        (tree(["run_20240301", "run_20240411"]), "patients or batches"),
    ],
)
def test_folders_that_need_not_be_classes_are_refused_until_the_user_says_so(tmp_path, write_images, names, message):
    with pytest.raises(DataError, match=f"{message}.*:folders"):
        open_images(write_images(tmp_path, names))
    assert set(open_images(f"{tmp_path}:folders").class_names) == {name.partition("/")[0] for name in names}


@pytest.mark.parametrize(
    "names",
    [
        tree(["train", "car", "test tube"]),
        tree(["grade_0", "grade_1"]),
        tree(["00000", "00001"], files=["00000_00000.ppm"]),
        tree(["0", "1"], files=["0.png", "1.png"]),
        tree(["n01", "n02"], ["images/"]),
        tree(["cat"], ["tabby/", "other/"]) + tree(["dog"], ["pug/", "collie/", "other/"]),
        tree(["mask", "no_mask"]),
        tree(["c0", "c1", "c2"]),
        tree(["class_01", "class_02", "class_03"]),
        tree(["00", "01", "02"], files=["0.png", "1.png"]),
        tree(["n01440764", "n01443537", "n01484850"]),
        tree(["001.Albatross", "002.Auklet", "003.Blackbird"]),
        tree(["A320", "A330", "A340"]),
        tree(["050euro", "100euro", "200euro"]),
        tree(["cat_2024-03-01", "dog_2024-03-01"]),
        tree(["car", "bus", "ship"]) + tree(["train"], ["steam/", "diesel/"]),
        tree(["cat", "dog"], files=["a.jpg", "b.jpg", "a_copy.png", "b_copy.png", "more/a.jpg"]),
        ["rose/wild.jpg", "rose/wild_garden.png", "iris/1.jpg"],
        tree(["cat", "dog"], files=["a.png", "a_flipped.png", "a (1).png", "a.bmp"]),
    ],
)
def test_classes_that_only_resemble_something_else_stay(tmp_path, write_images, classes, names):
    assert classes(open_images(write_images(tmp_path, names))) == {name: name.partition("/")[0] for name in names}


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{c}/{i}.png", "{c}/{i}_maske.png"),
        ("{c}/{i}.jpg", "{c}/{i}-outline.jpg"),
        ("{c}/{i}.jpg", "{c}/{i}.png"),
        ("{c}/img_{i}.png", "{c}/mask_{i}.png"),
        ("{c}/{i}_sat.jpg", "{c}/{i}_GT.png"),
        ("{c}/images/{i}.png", "{c}/masks/{i}.png"),
        ("images/{c}/{i}.jpg", "segmentations/{c}/{i}.png"),
    ],
)
def test_masks_are_left_out_with_a_notice(tmp_path, write_images, caplog, image, mask, mode):
    samples = [{"c": c, "i": i} for c in "ab" for i in range(2)]
    write_images(tmp_path, [image.format(**sample) for sample in samples])
    for file in (tmp_path / mask.format(**sample) for sample in samples):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.tri(20, 24, dtype=bool)).convert(mode).save(file)
    images = open_images(tmp_path)
    assert images.class_names == ("a", "b") and len(images) == len(open_images(f"{tmp_path}:unlabelled")) == 4
    assert all(np.ptp(np.asarray(images.image(row)), axis=2).any() for row in range(4))
    assert "4 images are masks" in caplog.text


def test_superpixels_are_left_out(tmp_path, write_images, picture):
    write_images(tmp_path, ["1.jpg", "2.jpg"], (96, 80))
    for i in (1, 2):
        picture(i, (8, 8)).resize((96, 80), Image.Resampling.NEAREST).save(tmp_path / f"{i}_regions.png")
    assert len(open_images(tmp_path)) == 2


@pytest.mark.parametrize("size", [(30, 20), (20, 20)])
@pytest.mark.parametrize(
    "copy", ["{c}/small/{c}{i}.jpg", "small/{c}/{c}{i}.png", "small/{c}{i}.jpg", "{c}/{c}{i}_s.jpg"]
)
def test_thumbnails_are_left_out(tmp_path, write_images, picture, classes, copy, size):
    expected = {f"{c}/{c}{i}.jpg": c for c in "ab" for i in range(2)}
    write_images(tmp_path, expected, (90, 60))
    for seed, (name, c) in enumerate(expected.items()):
        (file := tmp_path / copy.format(c=c, i=name[3])).parent.mkdir(parents=True, exist_ok=True)
        ImageOps.fit(picture(seed, (90, 60)), size).save(file)
    assert classes(open_images(tmp_path)) == expected


def test_a_smaller_namesake_that_shows_something_else_stays(tmp_path, write_images):
    write_images(tmp_path, ["a/1.jpg", "a/2.jpg", "b/3.jpg"], (48, 40))
    assert len(open_images(write_images(tmp_path, ["a/more/2.jpg", "a/more/1.jpg"]))) == 5


@pytest.mark.parametrize(
    ("image", "other", "pixels"),
    [
        ("images/2{}_training.tif", "1st_manual/2{}_manual1.gif", np.tri(20, 24, dtype=bool)),
        ("rgb/{}.png", "depth/{}.png", np.arange(480, dtype="u2").reshape(20, 24) * 9),
    ],
)
def test_folders_of_paired_plainer_images_are_refused(tmp_path, write_images, image, other, pixels):
    write_images(tmp_path, map(image.format, range(3)))
    (tmp_path / other).parent.mkdir()
    for i in range(3):
        Image.fromarray(pixels).save(tmp_path / other.format(i))
    with pytest.raises(DataError, match=r"pair up .*:folders"):
        open_images(tmp_path)
    assert len(open_images(f"{tmp_path}:folders").class_names) == 2
    write_images(tmp_path, [f"third/{i}.png" for i in range(3)])
    assert len(open_images(tmp_path).class_names) == 3


def write_table(file, header, *rows):
    file.write_text("\n".join([header, *rows, ""]))
    return file


def test_class_folders_beside_columns_of_yes_or_no(pets, classes):
    rows = ["cat/1.jpg,yes,no", "cat/2 b.jpg,no,yes", "dog/3.jpg,yes,no", "dog/4.png,no,yes"]
    table = write_table(pets / "metadata.csv", "file_name,indoor,outdoor", *rows)
    with pytest.raises(DataError, match="could be the folders 'cat', 'dog', or the columns 'indoor', 'outdoor'"):
        open_images(pets)
    images = open_images(f"{pets}:folders", concepts=table)
    assert (images.class_names, images.concept_names) == (("cat", "dog"), ("indoor", "outdoor"))
    write_table(table, "file_name,indoor", *(row.rpartition(",")[0] for row in rows))
    assert open_images(pets).class_names == ("cat", "dog")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels.csv", "x,y,tumour\n1,2,0\n3,4,1", "no column holds image paths.*:folders"),
        ("metadata.csv", "path,patient_id,ill\nA7/1.png,A7,1\nB2/2.png,B2,1", "the folders are its 'patient_id'"),
        ("reads.csv", "path,dx\nA7/1.png,x\nA7/3.png,y\nB2/2.png,x", "or 'x', 'y' of reads.csv"),
        ("labels.csv", "id,name\n0,A7\n1,B2", None),
    ],
)
def test_a_table_that_casts_doubt_on_the_folders(tmp_path, write_images, name, text, message):
    write_table(write_images(tmp_path, ["A7/1.png", "B2/2.png", "A7/3.png"]) / name, text)
    if message:
        with pytest.raises(DataError, match=message):
            open_images(tmp_path)
    else:
        assert open_images(tmp_path).class_names == ("A7", "B2")


@pytest.mark.parametrize("name", ["labels.csv", "metadata.csv", "out.csv"])
@pytest.mark.parametrize(
    "save", [str, lambda text: text.replace(",", ";").replace("0.", "0,").replace("1.000000", "1")]
)
def test_predictions_are_never_labels(pets, classes, name, save):
    before = classes(open_images(pets))
    rows = [f"{path},dog,{sure},1.000000" for path, sure in zip(before, ["1.000000", "0.512345"] * 2, strict=True)]
    (table := pets / name).write_text(save("\n".join(["path,label,confidence,barks", *rows])))
    assert classes(open_images(pets)) == before
    for spec, concepts in ((table, None), (pets, table)):
        with pytest.raises(DataError, match="a model's predictions"):
            open_images(spec, concepts=concepts)
    unlabelled = open_images(f"{table}:unlabelled")
    assert (len(unlabelled), unlabelled.class_names, unlabelled.concept_names) == (4, (), ())


def test_a_persons_confidence_is_no_prediction(pets):
    table = write_table(pets / "t.csv", "path,label,confidence", "cat/1.jpg,a,0.75", "dog/3.jpg,b,0.9")
    assert open_images(table).class_names == ("a", "b")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["x/y/k1.png", "x/y/k2.png", "z/k1.png"], {"k1.png": "a", "k2.png": "b"}),
        (["part_1/k1.png", "part_2/k2.jpg"], {"part_1/k1.png": "a", "part_2/k2.jpg": "b"}),
        (["x/k1.png", "x/k2.png", "z/k1.png", "z/k2.png"], "could be those in any of .*x.*z"),
        (["x/k1.png", "x/k2.png", "x/m1.png", "x/m2.png"], "each of 'code', 'other' could name the images"),
    ],
)
def test_a_tables_images_are_found_where_one_folder_and_one_column_fit(
    tmp_path, write_images, classes, files, expected
):
    table = write_table(write_images(tmp_path, files) / "t.csv", "code,other,label", "k1,m1,a", "k2,m2,b")
    if isinstance(expected, str):
        with pytest.raises(DataError, match=expected):
            open_images(table)
    else:
        assert classes(open_images(table)) == expected


def test_text_columns_are_concepts_with_one_value_each(pets, contents):
    rows = ["1.jpg,big,yes,S,Felis,seen in May", "2 b.jpg,small,no,M,Felis,", "3.jpg,big,no,S,Canis,a bit dark"]
    table = write_table(pets.with_name("c.csv"), "path,size,🐾,collar,species,said", *rows)
    images = open_images(pets, concepts=table)
    assert contents(images)["cat/2 b.jpg"][1] == {
        "size::big": 0,
        "size::small": 1,
        "🐾": 0,
        "collar::M": 1,
        "collar::S": 0,
    }
    assert images.exclusive_groups == ("size", "collar")
    write_table(table, "class,wing::red,wing::blue,coat::long,coat::short", "cat,1,1,1,0", "dog,0,1,0,0")
    assert open_images(pets, concepts=table).exclusive_groups == ()


@pytest.mark.parametrize(
    ("header", "cells", "known", "expected"),
    [
        ("label", ["NA", "-1", "EU", ""], [], ["NA", None, "EU", None]),
        ("label", ["NA", "EU", "AS", "NA"], [], [None, "EU", "AS", None]),
        ("label", ["NaN", "EU", "?", "#N/A"], [], [None, "EU", None, None]),
        ("label", ["NA", "1", "1", "NA"], [], [None, "1", "1", None]),
        ("label", ["NA", "-1", "EU", ""], ["NA", "-1", "EU"], ["NA", "-1", "EU", None]),
        ("label", ["NA", "", "", ""], ["NA"], ["NA", None, None, None]),
        ("label", ["-1", "1", "1", ""], [], ["-1", "1", "1", None]),
        ("label", ["-1", "1", "0", "0"], [], [None, "1", "0", "0"]),
        ("label,model_guess", ["NA,'-1", "-1,NA", "?,NA", ",NA"], [], ["NA", "-1", None, None]),
    ],
)
def test_na_and_minus_one_are_classes_where_that_is_known(
    tmp_path, write_images, classes, header, cells, known, expected
):
    files = [f"{i}.png" for i in range(4)]
    table = write_table(
        write_images(tmp_path, files) / "t.csv", f"path,{header}", *map(",".join, zip(files, cells, strict=True))
    )
    assert classes(open_images(table, layout=Layout().knowing(known))) == dict(zip(files, expected, strict=True))


def test_animals_with_attributes(tmp_path, write_images, contents):
    write_images(tmp_path, ["JPEGImages/ox/1.jpg", "JPEGImages/blue+whale/1.jpg"])
    write_table(tmp_path / "classes.txt", "     1\tox", "     2\tblue+whale")
    write_table(tmp_path / "predicates.txt", "     1\tswims", "     2\thorns")
    matrix = write_table(tmp_path / "predicate-matrix-binary.txt", "0 1", "1 0")
    expected = {
        "ox/1.jpg": ("ox", {"swims": 0, "horns": 1}),
        "blue+whale/1.jpg": ("blue+whale", {"swims": 1, "horns": 0}),
    }
    assert (
        contents(open_images(tmp_path)) == contents(open_images(tmp_path / "JPEGImages", concepts=matrix)) == expected
    )
    write_table(matrix, "0 1", "1")
    with pytest.raises(DataError, match="line 2: predicates"):
        open_images(tmp_path)


def test_a_workbook_and_json_lines(pets, contents):
    openpyxl = pytest.importorskip("openpyxl")
    rows = [["cat/1.jpg", 7, True], ["cat/2 b.jpg", 7.0, None], ["dog/3.jpg", "é", 0]]
    expected = {"cat/1.jpg": ("7", {"hat": 1}), "cat/2 b.jpg": ("7", {"hat": -1}), "dog/3.jpg": ("é", {"hat": 0})}
    write_table(
        pets / "t.jsonl", *(json.dumps(dict(zip(["file_name", "label", "hat"], row, strict=True))) for row in rows)
    )
    book = openpyxl.Workbook()
    book.active.append(["Read me", "first"])
    for row in (["Pets"], [], ["file", "label", "hat"], *rows):
        (book["data"] if "data" in book else book.create_sheet("data")).append(row)
    book["data"].merge_cells("B4:B5")
    book.save(pets / "t.xlsx")
    assert contents(open_images(pets / "t.xlsx")) == contents(open_images(pets / "t.jsonl")) == expected
    book.copy_worksheet(book["data"])
    book.save(pets / "t.xlsx")
    with pytest.raises(DataError, match="each of the sheets"):
        open_images(pets / "t.xlsx")


def test_hugging_face_parquet(tmp_path, picture, encoded, contents, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    features = {"img": {"_type": "Image"}, "kind": {"_type": "ClassLabel", "names": ["zebra", "NA", "ant"]}}
    (tmp_path / "data").mkdir()
    picture(9).save(tmp_path / "teaser.png")
    for name, labels in {
        "train-00000-of-00002": [2, 0],
        "train-00001-of-00002": [1],
        "test-00000-of-00001": [-1],
    }.items():
        cells = [{"bytes": encoded(picture(label + 1), "PNG"), "path": None} for label in labels]
        table = arrow.table({"img": cells, "kind": labels, "hat": [label == 0 for label in labels]})
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        parquet.write_table(table, tmp_path / "data" / f"{name}.parquet")
    with pytest.raises(DataError, match="holds the splits 'test', 'train'"):
        open_images(tmp_path)
    images = open_images(f"{tmp_path}:train")
    assert images.class_names == ("zebra", "NA", "ant") and sorted(images.labels) == [0, 1, 2]
    assert all(images.image(row).tobytes() == picture(label + 1).tobytes() for row, label in enumerate(images.labels))
    assert images.concepts[:, 0].tolist() == (images.labels == 0).tolist()
    assert open_images(f"{tmp_path}:test").labels.tolist() == [-1] and len(open_images(f"{tmp_path}:unlabelled")) == 4
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DataError, match=r"conceptshift\[parquet\]"):
        open_images(f"{tmp_path}:train")


def write_archive(file, members):
    with zipfile.ZipFile(file, "w") if file.suffix == ".zip" else tarfile.open(file, "w:gz") as archive:
        for name, data in members.items():
            if file.suffix == ".zip":
                archive.writestr(name, data)
            else:
                (member := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return file


@pytest.mark.parametrize("name", ["set.zip", "set.tar.gz"])
def test_an_archive_is_read_like_its_folder_and_again_once_changed(tmp_path, picture, encoded, classes, name):
    members = {
        path: encoded(picture(i)) for i, path in enumerate(tree(["set/train", "set/test"], ["é/", "b/"], ["1.jpg"]))
    }
    file = write_archive(tmp_path / name, members | {"__MACOSX/set/._1.jpg": b"litter"})
    with pytest.raises(DataError, match="splits 'test', 'train'"):
        open_images(file)
    assert classes(open_images(f"{file}:test")) == {"é/1.jpg": "é", "b/1.jpg": "b"}
    write_archive(file, {"in/a.jpg": encoded(picture(0)), "labels.csv": b"file,label\na.jpg,owl\n"})
    assert classes(open_images(file)) == {"a.jpg": "owl"}
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(DataError, match="Get a whole copy"):
        open_images(file)


def test_any_json_field_of_a_tar_can_be_the_class(tmp_path, picture, encoded, caplog):
    members = {f"{i}.jpg": encoded(picture(i)) for i in range(2)}
    members |= {f"{i}.json": json.dumps({"key": i, "breed": "ab"[i]}).encode() for i in range(2)}
    file = write_archive(tmp_path / "0.tgz", members)
    assert not open_images(file).class_names and "one of 'key', 'breed' is the class" in caplog.text
    assert open_images(file, layout=Layout(label_column="breed")).class_names == ("a", "b")
    assert "no effect" not in caplog.text
    with pytest.raises(DataError, match="no column is named 'bread'"):
        open_images(file, layout=Layout(label_column="bread"))
