import csv
import io
import os
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from data_shards import DataError, UnmatchedTableError, check_spec, open_images, pack
from data_shards.sources.text import read_table

CLASSES = {"cat/1.jpg": "cat", "cat/2 b.jpg": "cat", "dog/3.jpg": "dog", "dog/4.png": "dog"}
LIST = "cat/1.jpg 1\ncat/2 b.jpg 1\ndog/3.jpg 0\ndog/4.png 0\n"
TABLE = "path,label,furry,barks\ncat/1.jpg,cat,1,0\ncat/2 b.jpg,cat,,0\ndog/3.jpg,dog,1,1\ndog/4.png,dog,0,1\n"
TABLE_CONTENTS = {
    "cat/1.jpg": ("cat", {"furry": 1, "barks": 0}),
    "cat/2 b.jpg": ("cat", {"furry": -1, "barks": 0}),
    "dog/3.jpg": ("dog", {"furry": 1, "barks": 1}),
    "dog/4.png": ("dog", {"furry": 0, "barks": 1}),
}

ANY_TEXT = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "backslashes": lambda text: text.replace("/", "\\").encode(),
    "dot-slash": lambda text: text.replace("cat/", "./cat/").encode(),
    "title": lambda text: f"Pets, as of May\n\n{text}".encode(),
    "empty rows": lambda text: text.replace("\n", "\n\n,,,\n").encode(),
    "upper-case paths": lambda text: text.replace("cat/1.jpg", "CAT/1.JPG").encode(),
    "repeated row": lambda text: (text + text.splitlines()[-1]).encode(),
}
ANY_TABLE = {
    **ANY_TEXT,
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "Excel's hint": lambda text: ("sep=;\n" + text.replace(",", ";")).encode(),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "padded": lambda text: text.replace(",", " , ").encode(),
    "padded title": lambda text: f"Image,,,\n{text}".encode(),
    "trailing commas": lambda text: text.replace("\n", ",,\n").encode(),
    "words": lambda text: text.replace(",1", ",TRUE").replace(",0", ",no").replace(",,", ",N/A,").encode(),
    "decimal commas": lambda text: text.replace(",", ";").replace(";1", ";1,0").encode(),
    "exponents": lambda text: text.replace(",1", ",1E+00").encode(),
    "other headings": lambda text: text.replace("path,label", "File Name,CLASS").encode(),
    "remarks": lambda text: text.replace("\n", ",checked\n").replace("checked", "Remarks", 1).encode(),
    "row numbers": lambda text: "".join(f"{i or ''},{row}\n" for i, row in enumerate(text.splitlines())).encode(),
}


def opened(folder, name, data, part=""):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return open_images(f"{folder / name}{part}")


@pytest.fixture
def classes(contents):
    return lambda images: {name: label for name, (label, _) in contents(images).items()}


def test_class_folders_as_people_keep_them(pets, write_images, classes, caplog):
    write_images(pets, ["dog/summer/5.JPEG", ".ipynb_checkpoints/x.jpg", "__MACOSX/cat/1.jpg", "cat/._1.jpg"])
    for litter in (".DS_Store", "cat/Thumbs.db", "README.md"):
        (pets / litter).touch()
    (pets / "bird").mkdir()
    assert classes(open_images(str(pets))) == {**CLASSES, "dog/summer/5.JPEG": "dog"}
    assert "not classes: 'bird'" in caplog.text


def test_a_wrapping_folder_is_looked_into(pets, classes):
    assert classes(open_images(str(pets.parent))) == CLASSES


def test_a_flat_folder_is_unlabelled(pets):
    flat, forced = open_images(str(pets / "cat")), open_images(f"{pets}:unlabelled")
    assert (flat.class_names, flat.labels.tolist()) == ((), [-1, -1])
    assert (forced.class_names, len(forced)) == ((), 4)


def test_names_from_macos_and_old_encodings(tmp_path, write_images):
    write_images(tmp_path, [unicodedata.normalize("NFD", "café/a.jpg"), os.fsdecode(b"10/\xe9.jpg"), "9/b.jpg"])
    images = open_images(str(tmp_path))
    assert images.class_names == ("9", "10", "café")
    assert "10/\\xe9.jpg" in map(images.name, range(3))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat/1.jpg", "stray.jpg"], r"beside its class folders: 'stray\.jpg'"),
        (["train/cat/1.jpg", "test/cat/2.jpg"], "splits 'test', 'train', not classes"),
        (["cat/1.jpg", "Cat/2.jpg"], "nearly the same name: 'Cat', 'cat'"),
        ([], "holds no images"),
    ],
)
def test_a_folder_that_cannot_be_classes_is_refused(tmp_path, write_images, names, message):
    with pytest.raises(DataError, match=message):
        open_images(str(write_images(tmp_path, names)))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("pest", "pest does not exist in .* Did you mean pets"),
        ("pets:val", "has no part 'val'"),
        ("pets/cat/1.jpg", "is a single image"),
        ("demo:train", "Choose from 'source', 'target', 'test'"),
        ("cub:train", "cub was not found"),
        ("", "path is empty"),
    ],
)
def test_a_wrong_spec_is_caught_by_the_quick_check(pets, monkeypatch, spec, message):
    monkeypatch.chdir(pets)
    with pytest.raises(DataError, match=message):
        check_spec(spec, pets.parent)


def test_the_root_comes_before_the_working_directory(tmp_path, write_images, monkeypatch):
    write_images(tmp_path, ["root/set/1.jpg", "here/set/1.jpg", "here/set/2.jpg", "here/mine/1.jpg"])
    monkeypatch.chdir(tmp_path / "here")
    assert [len(open_images(spec, root=tmp_path / "root")) for spec in ("set", "mine")] == [1, 1]
    assert len(open_images("set")) == 2


@pytest.mark.parametrize("form", ANY_TEXT)
def test_a_list_as_people_save_it(pets, classes, form):
    images = opened(pets, "list.txt", ANY_TEXT[form](LIST))
    assert classes(images) == CLASSES
    assert images.class_names == ("dog", "cat")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cat/1.jpg\ndog/3.jpg\n", {"cat/1.jpg": None, "dog/3.jpg": None}),
        ("cat/1.jpg\tbig cat\ndog/3.jpg  -1\n", {"cat/1.jpg": "big cat", "dog/3.jpg": None}),
        ("cat/1.jpg A\ndog/3.jpg a\n", {"cat/1.jpg": "A", "dog/3.jpg": "a"}),
        ("cat/1.jpg 1\ndog/3.jpg 2\n", {"cat/1.jpg": "cat", "dog/3.jpg": "dog"}),
        ("cat/1.jpg 7\ncat/2 b.jpg 9\n", {"cat/1.jpg": "7", "cat/2 b.jpg": "9"}),
    ],
)
def test_labels_always_come_from_the_list(pets, classes, text, expected):
    assert classes(opened(pets, "list.txt", text)) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cat/1.jpg 0", r"lines 1 and 5: 'cat/1\.jpg' has two labellings"),
        ("CAT\\1.jpg 0", "lines 1 and 5"),
        ("../secret.jpg 0", r"line 5: '\.\./secret\.jpg' leaves the data folder"),
        ("cat/../../secret.jpg 0", "line 5: .* leaves the data folder"),
        ("/elsewhere/secret.jpg 0", "line 5: .* leaves the data folder"),
        ("C:\\pets\\secret.jpg 0", "line 5: .* leaves the data folder"),
        pytest.param("a/" * 2000 + "b.jpg 0", "1 of the 5 images", id="very deep"),
        ("dog/5.jpg", "line 5: .* has no label"),
        ("dog/5.jpg 1 2", "line 5: .* more than one label"),
        ("4 images in all", "line 5: .* is not an image's path"),
        ("dog/5.jpg 0\ndog/6.jpg 0", r"dog/5\.jpg: missing\n  dog/6\.jpg: missing"),
    ],
)
def test_a_bad_list_is_refused_by_line(pets, write_images, line, message):
    write_images(pets.parent, ["secret.jpg"])
    with pytest.raises(DataError, match=message):
        opened(pets, "list.txt", LIST + line)


def test_absolute_paths_inside_the_data_folder_are_fine(pets, classes):
    assert classes(opened(pets, "list.txt", "".join(f"{pets}/{line}\n" for line in LIST.splitlines()))) == CLASSES


def test_a_lists_images_are_found_under_the_root(tmp_path, write_images, classes):
    write_images(tmp_path / "root/office_home", ["Real World/TV/1.jpg", "Real World/Bed/1.jpg"])
    (tmp_path / "real.txt").write_text("Real/TV/1.jpg 1\nReal/Bed/1.jpg 0\n")
    found = open_images(str(tmp_path / "real.txt"), root=tmp_path / "root")
    assert classes(found) == {"Real World/TV/1.jpg": "TV", "Real World/Bed/1.jpg": "Bed"}
    with pytest.raises(DataError, match=r"none of its images was found, such as 'Real/TV/1\.jpg'"):
        open_images(str(tmp_path / "real.txt"))


@pytest.mark.parametrize("form", ANY_TABLE)
def test_a_table_as_people_save_it(pets, contents, form):
    data = ANY_TABLE[form](TABLE)
    assert contents(opened(pets, "table.csv", data)) == TABLE_CONTENTS
    assert contents(open_images(str(pets), concepts=pets / "table.csv")) == TABLE_CONTENTS


def test_a_table_named_txt_and_labels_in_another_case(pets, contents):
    text = TABLE.replace(",", "\t").replace("4.png\tdog", "4.png\tDOG")
    assert contents(opened(pets, "table.txt", text)) == TABLE_CONTENTS


def test_a_table_of_ids_without_endings(pets, classes):
    images = opened(pets / "dog", "train.csv", "id,label,class name\n3,0,pug\n4,1,collie\n")
    assert classes(images) == {"3.jpg": "pug", "4.png": "collie"}


def test_a_table_without_a_header_or_with_a_split(pets, classes):
    assert classes(opened(pets, "bare.csv", "cat/1.jpg,a\ndog/3.jpg,b\n")) == {"cat/1.jpg": "a", "dog/3.jpg": "b"}
    text = "img,y,split\ncat/1.jpg,1.0,train\ndog/3.jpg,0,Test\n"
    assert classes(opened(pets, "split.csv", text, ":test")) == {"dog/3.jpg": "0"}
    with pytest.raises(DataError, match="no rows of the part 'val'"):
        opened(pets, "split.csv", text, ":val")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TABLE + "dog/3.jpg,cat,1,1", "lines 4 and 6: .* two labellings"),
        (TABLE + "dog/3.jpg,dog,1,0", "lines 4 and 6: .* two labellings"),
        (TABLE.replace("dog,0,1", "dog,ye,1"), "line 5: 'ye' under 'furry'"),
        (TABLE.replace("dog,0,1", "dog,-1,1"), "line 5: '-1' under 'furry'"),
        (TABLE.replace("dog,0,1", "dog,0.5,1"), "line 5: '0.5' under 'furry'"),
        (TABLE.replace("2 b", "2,b"), "line 3: 5 cells where the header on line 1 has 4"),
        (TABLE[:-5], "line 5: 2 cells"),
        (TABLE.replace("cat/1", '"cat/1'), "line 2: a cell opens a quote"),
        (TABLE.replace("barks", "Furry"), "line 1: two columns are named 'furry'"),
        (TABLE.replace("dog/3", "dög/3").encode("cp1252"), "line 4: not UTF-8"),
        (TABLE.partition("\n")[2], "line 1: the header is missing"),
        (b"PK\x03\x04 a workbook", "is a spreadsheet"),
        ("", "is empty"),
    ],
)
def test_a_bad_table_is_refused_by_line(pets, data, message):
    with pytest.raises(DataError, match=message):
        opened(pets, "table.csv", data)


CELL = st.builds("{}{}{}".format, st.sampled_from("anyz"), st.text('anyz ,;"\t|é', max_size=5), st.integers(0, 9))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.lists(CELL, min_size=3, max_size=3)),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, rows, delimiter, quoting):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([["a", "path", "b"], *rows])
    (tmp_path / "t.csv").write_bytes(file.getvalue().encode())
    assert [cells for _, cells in read_table(tmp_path / "t.csv", ["path"]).rows] == rows


def test_concepts_by_class_join_by_name_on_packed_shards_too(pets, tmp_path, contents):
    table = tmp_path / "concepts.csv"
    table.write_text("Animal;coat::long;coat::short;barks\nfox;0;0;0\nDOG;yes;no;yes\ncat;;1;FALSE\n")
    by_class = {
        "dog": {"coat::long": 1, "coat::short": 0, "barks": 1},
        "cat": {"coat::long": -1, "coat::short": 1, "barks": 0},
    }
    pack(pets, tmp_path / "plain")
    for images in (open_images(str(tmp_path / "plain"), concepts=table), pack(pets, tmp_path / "out", concepts=table)):
        assert contents(images) == {name: (label, by_class[label]) for name, label in CLASSES.items()}
        assert images.concept_groups == ("coat", "coat", "barks")


@pytest.mark.parametrize("key", ["3.jpg", "3", "pets/dog/3.jpg", "{pets}/dog/3.jpg"])
def test_concepts_by_image_join_on_any_unambiguous_ending(pets, tmp_path, contents, key):
    (tmp_path / "t.csv").write_text(f"image,barks\n{key.format(pets=pets)},1\nelsewhere/dog/4.png,0\n")
    found = contents(open_images(str(pets), concepts=tmp_path / "t.csv"))
    assert {name: concepts["barks"] for name, (_, concepts) in found.items()} == {
        **dict.fromkeys(CLASSES, -1),
        "dog/3.jpg": 1,
    }


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("class,barks\ndog,1\ncats,0\n", DataError, r"no row for the classes 'cat'.*'cats \(line 3\)'"),
        ("class,barks\n0,1\n1,0\n", DataError, "no row for the classes 'cat', 'dog'"),
        ("class,barks\ndog,1\ncat,0\nDog,0\n", DataError, "lines 2 and 4"),
        ("class,barks\ndog,x\ncat,\n", DataError, "line 2: 'x' under 'barks'"),
        ("furry,barks\nyes,no\nno,yes\n", DataError, "no column names a class or an image"),
        ("path,barks\n1.jpg,1\n", DataError, "line 2: '1.jpg' fits both"),
        ("path,barks\nowl/1.jpg,1\n", UnmatchedTableError, "no row for any of the images"),
    ],
)
def test_a_concept_table_that_does_not_fit_is_refused_before_packing(
    pets, tmp_path, write_images, text, error, message
):
    write_images(pets, ["dog/1.jpg"])
    (pets / "dog/empty.jpg").touch()
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(error, match=message):
        open_images(str(pets), concepts=tmp_path / "t.csv")
