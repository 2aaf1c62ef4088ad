import bz2
import csv
import gzip
import hashlib
import json
import shutil
import struct
from collections import Counter

import numpy as np
import pytest
import torchvision
from PIL import Image
from scipy.io import loadmat
from sklearn.datasets import load_digits

from data_shards import DataError, open_images
from data_shards.sources.birds import APPROXIMATE, CONCEPT_ATTRIBUTES
from data_shards.sources.resolve import resolve
from data_shards.sources.skincon import CONCEPT_NAMES

PAPERS_DIGIT_CONCEPTS = [[0], [1], [1, 2, 3, 4], [3, 5], [1, 3, 6], [1, 2, 3, 7], [0, 8], [1, 3], [0, 9], [0, 10]]


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def assert_equals_torchvision(images, reference, tolerance=0):
    assert len(images) == len(reference) and images.class_names == tuple("0123456789")
    numbers = [int(images.name(i).removesuffix(".png")) for i in range(len(images))]
    for i in range(0, len(images), max(1, len(images) // 100)):
        image, label = reference[numbers[i]]
        assert images.labels[i] == label
        assert np.flatnonzero(images.concepts[i]).tolist() == PAPERS_DIGIT_CONCEPTS[label]
        assert np.abs(np.asarray(images.image(i)).astype(int) - np.asarray(image.convert("RGB"))).max() <= tolerance


@pytest.fixture
def stand_ins(real_data, tmp_path, picture, encoded):
    """A data root with the real lists, and a function that puts one small image at many paths."""
    (tmp_path / "lists").symlink_to(real_data / "lists")
    (tmp_path / "cub").symlink_to(real_data / "cub")
    (tmp_path / "image.jpg").write_bytes(encoded(picture(0, (8, 8))))

    def place(folder, names):
        paths = [tmp_path / folder / name for name in names]
        for parent in {path.parent for path in paths}:
            parent.mkdir(parents=True, exist_ok=True)
        for path in paths:
            path.symlink_to(tmp_path / "image.jpg")

    return place


def test_the_demo_is_disjoint_real_digits_and_the_target_is_coloured():
    digits = load_digits()
    source, target, test = sets = [open_images(f"demo:{part}") for part in ("source", "target", "test")]
    numbers = [[int(images.name(i).removesuffix(".png")) for i in range(len(images))] for images in sets]
    assert sorted(number for part in numbers for number in part) == list(range(len(digits.target)))
    for images, part in zip(sets, numbers, strict=True):
        assert images.labels.tolist() == digits.target[part].tolist()
        assert [np.flatnonzero(row).tolist() for row in images.concepts] == [
            PAPERS_DIGIT_CONCEPTS[label] for label in images.labels
        ]
    colourfulness = [np.mean([np.ptp(images.image(i), axis=2) for i in range(20)]) for images in (source, target, test)]
    assert colourfulness[0] == 0 and min(colourfulness[1:]) > 10


def test_real_mnist(real_data, tmp_path):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for path in (real_data / "mnist").iterdir():
        (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    reference = torchvision.datasets.MNIST(tmp_path, train=False)
    assert_equals_torchvision(open_images("mnist:test", root=real_data), reference)
    train = resolve("mnist", tmp_path).read()
    assert train.labels.tolist() == torchvision.datasets.MNIST(tmp_path).targets.tolist()


def test_real_usps(real_data):
    reference = torchvision.datasets.USPS(real_data / "usps", train=False)
    assert_equals_torchvision(open_images("usps/usps.t.bz2", root=real_data), reference, tolerance=1)
    assert len(resolve("usps", real_data).read().names) == 7291


def test_real_svhn(real_data):
    arrays = loadmat(real_data / "svhn/test_32x32.mat")
    labels = [0 if label == 10 else label for label in arrays["y"].ravel()]
    reference = [(Image.fromarray(arrays["X"][..., i]), label) for i, label in enumerate(labels)]
    assert_equals_torchvision(open_images("svhn:test", root=real_data), reference)


def test_real_mnist_m_and_pacs(real_data, contents):
    listed = dict(line.split() for line in (real_data / "mnist_m/mnist_m_test_labels.txt").read_text().splitlines())
    images = open_images("mnistm:test", root=real_data)
    assert {name: label for name, (label, _) in contents(images).items()} == listed
    assert len(images.concept_names) == 11

    reference = torchvision.datasets.ImageFolder(real_data / "pacs/cartoon")
    cartoon = open_images("pacs/cartoon", root=real_data)
    assert list(cartoon.class_names) == reference.classes
    assert Counter(cartoon.labels.tolist()) == Counter(reference.targets)


def test_a_truncated_digit_file_is_named(tmp_path):
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 2, 28, 28) + bytes(1000))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 2) + bytes(2))
    with pytest.raises(DataError, match=r"t10k-images\.idx3-ubyte is cut short"):
        open_images(f"{tmp_path}:test")


def test_a_missing_set_is_downloaded_into_the_root_and_checked(server, tmp_path, monkeypatch):
    data = bz2.compress(b"10 1:1 256:-1\n1 2:1\n")
    entry = [f"{server.url}/usps.t.bz2", "usps.t.bz2", hashlib.md5(data).hexdigest()]
    monkeypatch.setattr(torchvision.datasets.USPS, "split_list", {"test": entry})
    (server.folder / "usps.t.bz2").write_text("a login page")
    with pytest.raises(DataError, match="does not match its checksum"):
        open_images("usps:test", root=tmp_path / "root")
    assert not list((tmp_path / "root/usps").glob("usps*"))

    (server.folder / "usps.t.bz2").write_bytes(data)
    server.requests.clear()
    for _ in range(2):
        assert sorted(open_images("usps:test", root=tmp_path / "root").labels) == [0, 9]
    assert (tmp_path / "root/usps/usps.t.bz2").read_bytes() == data and server.requests.total() == 1


def test_mnist_downloads_both_of_its_files(server, tmp_path, monkeypatch):
    files = {
        "train-images-idx3-ubyte.gz": gzip.compress(struct.pack(">4I", 2051, 1, 28, 28) + bytes(784)),
        "train-labels-idx1-ubyte.gz": gzip.compress(struct.pack(">2IB", 2049, 1, 7)),
    }
    for name, data in files.items():
        (server.folder / name).write_bytes(data)
    sums = [(name, hashlib.md5(data).hexdigest()) for name, data in files.items()]
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [server.url + "/"])
    monkeypatch.setattr(torchvision.datasets.MNIST, "resources", sums)
    assert open_images("mnist", root=tmp_path / "root").labels.tolist() == [7]


def test_real_cub_reports_absent_images_and_marks_its_concepts_approximate(real_data):
    with pytest.raises(DataError, match=r"5,\d{3} of the 5,994 images"):
        open_images("cub:train", root=real_data)
    train, test = (open_images(f"cub:{part}", root=real_data, skip_broken=True) for part in ("train", "test"))
    assert len(train) + len(test) == 543 and train.notes == (APPROXIMATE,)
    assert (len(train.class_names), len(train.concept_names), len(set(train.concept_groups))) == (200, 112, 28)
    assert train.concept_names[0] == "has_bill_shape::dagger"
    shares = np.loadtxt(real_data / "cub/CUB_200_2011/attributes/class_attribute_labels_continuous.txt")
    for i in range(len(train)):
        assert train.name(i).startswith(train.class_names[train.labels[i]] + "/")
        assert train.concepts[i].tolist() == [shares[train.labels[i], k] >= 50 for k in CONCEPT_ATTRIBUTES]


def test_cub_concepts_are_the_vote_of_the_training_images(tmp_path, write_images):
    names = [f"001.Auk/{i}.jpg" for i in range(1, 5)]
    cub = write_images(tmp_path / "CUB_200_2011/images", names).parent
    (cub / "images.txt").write_text("".join(f"{i} {name}\n" for i, name in enumerate(names, 1)))
    (cub / "classes.txt").write_text("1 001.Auk\n")
    (cub / "image_class_labels.txt").write_text("1 1\n2 1\n3 1\n4 1\n")
    (cub / "train_test_split.txt").write_text("1 1\n2 1\n3 1\n4 0\n")
    (tmp_path / "attributes.txt").write_text("".join(f"{k} part::{k}\n" for k in range(1, 313)))
    # For each attribute, the four images' answers as "present certainty". The fourth is a test image.
    answers = {2: ["1 4", "0 4", "0 4", "1 4"], 5: ["1 4", "0 1", "0 1", "0 4"], 7: ["1 2", "0 3", "0 1", "0 4"]}
    (cub / "attributes").mkdir()
    (cub / "attributes/image_attribute_labels.txt").write_text(
        "".join(f"{i} {k} {vote} {'0 ' * (i == 2)}1.5\n" for k in answers for i, vote in enumerate(answers[k], 1))
    )
    images = open_images("cub:test", root=tmp_path)
    assert images.concept_names[:4] == ("part::2", "part::5", "part::7", "part::8")
    assert images.concepts[0, :4].tolist() == [0, 1, 1, -1] and images.notes == ()


def test_real_waterbirds(real_data, tmp_path, stand_ins, contents):
    rows = rows_of(real_data / "lists/waterbirds/metadata.csv")
    target = {row["img_filename"]: row for row in rows if row["split"] == "2" and row["y"] != row["place"]}
    source = [row["img_filename"] for row in rows if row["split"] == "0" and row["y"] == row["place"]]
    with pytest.raises(DataError, match="none of its images was found"):  # CUB's images have the same names
        open_images("waterbirds:target", root=tmp_path)
    stand_ins("waterbirds", [*target, *source])

    two = open_images("waterbirds:target", root=tmp_path)
    assert len(two) == 2897 and np.bincount(two.labels).tolist() == [2255, 642]
    assert all(label == ("landbird", "waterbird")[int(target[name]["y"])] for name, (label, _) in contents(two).items())
    species, cub = (resolve(spec, tmp_path).read() for spec in ("waterbirds:source200", "cub:train"))
    assert species.names == source and species.class_names == cub.class_names
    assert [species.class_names[label] for label in species.labels] == [name.split("/")[0] for name in source]
    of_species = dict(zip(cub.labels.tolist(), cub.concepts.values.tolist(), strict=True))
    assert species.concepts.values.tolist() == [of_species[label] for label in species.labels.tolist()]


@pytest.mark.parametrize(
    ("part", "file", "counts"),
    [("I-II", "white", [199, 261, 1064]), ("III-IV", "light", [172, 156, 870]), ("V-VI", "dark", [48, 45, 331])],
)
def test_real_skincon_from_either_layout(real_data, tmp_path, stand_ins, contents, part, file, counts):
    lists = real_data / "lists/skincon"
    vectors = {row["ImageID"]: json.loads(row["concept_values"]) for row in rows_of(lists / f"{file}_dataset.csv")}
    stand_ins("skincon/images", vectors)
    from_lists = contents(images := open_images(f"skincon:{part}", root=tmp_path))
    assert np.bincount(images.labels).tolist() == counts
    assert {name: list(concepts.values()) for name, (_, concepts) in from_lists.items()} == vectors

    # SkinCON's own table, rebuilt from all three lists with its columns in another order and one flagged row.
    shutil.copy(lists / "fitzpatrick17k.csv", tmp_path / "skincon")
    with (tmp_path / "skincon/annotations_fitzpatrick17k.csv").open("w", newline="") as table:
        writer = csv.writer(table)
        writer.writerows([["", "ImageID", *CONCEPT_NAMES[::-1], "Do not consider this image"], [0, "x.jpg", *[1] * 49]])
        for row in (row for path in lists.glob("*_dataset.csv") for row in rows_of(path)):
            writer.writerow([1, row["ImageID"], *json.loads(row["concept_values"])[::-1], 0])
    from_tables = resolve(f"skincon:{part}", tmp_path).read()
    assert {
        name: (from_tables.class_names[label], dict(zip(CONCEPT_NAMES, values, strict=True)))
        for name, label, values in zip(from_tables.names, from_tables.labels, from_tables.concepts.values, strict=True)
    } == from_lists


@pytest.mark.parametrize(
    ("file", "folder", "count", "classes"),
    [
        ("office_home/labeled_source_images_Art.txt", "office_home", 2427, 65),
        ("office_home/labeled_target_images_Real_3.txt", "OfficeHomeDataset_10072016", 195, 65),
        ("domainnet126/unlabeled_target_images_clipart_3.txt", "domainnet", 18325, 126),
        ("visda2017/image_list.txt", "visda2017/validation", 55388, 12),
    ],
)
def test_real_lists_keep_their_numbering_and_gain_names(real_data, tmp_path, stand_ins, file, folder, count, classes):
    entries = [line.rsplit(" ", 1) for line in (real_data / "lists" / file).read_text().splitlines()]
    stand_ins(folder, [name for name, _ in entries[::10]])
    listing = resolve(f"lists/{file}", tmp_path).read()
    assert (len(listing.names), len(listing.class_names)) == (count, classes)
    assert listing.labels.tolist() == [int(label) for _, label in entries]
    assert [listing.class_names[label] for label in listing.labels] == [name.split("/")[-2] for name, _ in entries]
    assert listing.images[0] == str(tmp_path / folder / entries[0][0])
