"""Tables and lists as public sets and tools lay them out: read rightly, or refused with the setting that decides."""

import csv
import io
import logging
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from data_shards import DataError, Layout, open_images
from data_shards.commands import main
from data_shards.reading import read_ahead, resolve_all
from data_shards.sources.concept_table import read_concept_table
from data_shards.sources.tables import read_image_table
from data_shards.sources.text import read_table

FILES = [f"pics/{i}.png" for i in range(4)]


@pytest.fixture
def folder(tmp_path, write_images, caplog, monkeypatch):
    logger = logging.getLogger("data_shards")
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, "data_shards")
    return write_images(tmp_path / "set", FILES)


def table(header, *rows):
    """Each row's @ becomes its image's path."""
    return "\n".join([header, *(row.replace("@", file) for row, file in zip(rows, FILES, strict=False))]) + "\n"


def read(path, text=None, **layout):
    """The classes by row, and the concepts by name."""
    if text is not None:
        path.write_bytes(text.encode())
    listing = read_ahead(resolve_all(path, None, Layout(**layout))[0]).read()
    classes = [listing.class_names[label] if label >= 0 else None for label in listing.labels]
    return classes, dict(zip(listing.concepts.names, listing.concepts.values.T.tolist(), strict=True))


AABB = ["a", "a", "b", "b"]
NONE = [None] * 4
HAT = {"hat": [1, 0, 0, 1]}
READ_AS_THEY_ARE = {
    "class id": (table("Roi.X1,ClassId,Path", "5,12,@", "6,0,@", "5,1,@", "7,0,@"), ["12", "0", "1", "0"], {}),
    "binary class id": (table("path,label_idx", "@,0", "@,1", "@,1", "@,0"), ["0", "1", "1", "0"], {}),
    "name and id": (table("path,class_id,class", "@,1,a", "@,1,a", "@,0,b", "@,0,b"), AABB, {}),
    "coordinates": (table("path,x,y,label", "@,3,4,a", "@,5,6,a", "@,7,4,b", "@,8,9,b"), AABB, {}),
    "one-hot": (table("filename, b, a, c", "@, 0, 1, 0", "@, 0, 1, 0", "@, 1, 0, 0", "@, 1, 0, 0"), AABB, {}),
    "one-hot with blanks": (table("image,a,b,Unlabeled", "@,1.0,,", "@,,1.0,", "@,,,1.0"), ["a", "b", None], {}),
    "a group is no class": (table("path,c::a,c::b", "@,1,0", "@,0,1"), NONE[:2], {"c::a": [1, 0], "c::b": [0, 1]}),
    "annotation tool": (
        table("image,annotation_id,choice,annotator", *(f"/far/away/@,{i % 2},{c},1" for i, c in enumerate(AABB))),
        AABB,
        {},
    ),
    "kinds of presence": (
        table("dx,dots,scan", "a,absent,@", "a,Regular,@", "b,,@", "b,regular,@"),
        AABB,
        {"dots::absent": [1, 0, -1, 0], "dots::Regular": [0, 1, -1, 1]},
    ),
    "a concept named photo": (table("path,label,photo", "@,a,yes", "@,b,no"), ["a", "b"], {"photo": [1, 0]}),
    "a full stop and wide letters": (
        table("path,label,hat,coat", "@,ab,1,red", "@,ab.,0,red.", "@,cd,0,tan", "@,\uff43\uff44,1,\uff52ed"),
        ["ab", "ab", "cd", "cd"],
        HAT | {"coat::red": [1, 1, 0, 1], "coat::tan": [0, 0, 1, 0]},
    ),
    "thousands": (table("path,label", "@,1", '@,"1,000"', "@,1.000", "@,2"), ["1", "1,000", "1.000", "2"], {}),
    "three decimals": (table("path,label", "@,1.000", "@,2.000"), ["1", "2"], {}),
    "a class named like a heading": (table("scan,dx", "@,a", "@,photo", "@,b"), ["a", "photo", "b"], {}),
    "a note of two lines": (table("path,label,note", '@,a,"dark,\nand small, too"', '@,b,5" wide'), ["a", "b"], {}),
    "padded with NULs": (table("path,label", "@,a\0\0", "@\0,b"), ["a", "b"], {}),
    "row names": (table("label\that", "@\ta\t1", "@\ta\t0", "@\tb\t0", "@\tb\t1"), AABB, HAT),
    "one-hot letters": (table("filename, X, Y, Z", "@, 0, 1, 0", "@, 1, 0, 0", "@, 0, 0, 1"), ["Y", "X", "Z"], {}),
    "one-hot, named like headings": (
        table("id,path,date,target,fig", "5,@,1,0,0", "6,@,0,1,0", "7,@,0,0,1"),
        ["date", "target", "fig"],
        {},
    ),
    "a binary label is no one-hot column": (
        table("path,label,hat,tie", "@,1,0,0", "@,0,1,0", "@,0,0,1"),
        ["1", "0", "0"],
        {"hat": [0, 1, 0], "tie": [0, 0, 1]},
    ),
    "a label beside a coarser category": (table("path,category,label", "@,x,a", "@,x,b"), ["a", "b"], {}),
    "a label beside a lone y": (table("path,label,y", "@,a,4", "@,a,5", "@,b,9"), ["a", "a", "b"], {}),
    "female and male": (table("path,label,sex", "@,a,F", "@,a,F", "@,b,F", "@,b,M"), AABB, {}),
    "quoted, with spaces": (
        table('"path" "label" "hat"', '"@" "a b" TRUE', '"@" "c" NA'),
        ["a b", "c"],
        {"hat": [1, -1]},
    ),
    "row names before the paths": (table('"path" "label"', '"1" "@" "a"', '"2" "@" "b"'), ["a", "b"], {}),
    "spaces, with the path last": (
        table("image_id class_id super_class_id path", "1 5 1 @", "2 6 1 @"),
        ["5", "6"],
        {},
    ),
    "spaces": (table("4\nimage class hat ", "@ a  1", "@ a  0", "@ b  0", "@ b  1"), AABB, HAT),
}


@pytest.mark.parametrize("layout", READ_AS_THEY_ARE)
def test_an_unambiguous_table_needs_no_setting(folder, layout):
    text, *expected = READ_AS_THEY_ARE[layout]
    assert read(folder / "t.csv", text) == read(folder / "t.txt", text) == tuple(expected)


SIGNS = table("image_id,label,hat", "@,a,1", "@,a,-1", "@,b,-1", "@,b,1")
TWO_CLASSES = table("path,label,class", "@,a,x", "@,a,y", "@,b,x", "@,b,z")
ANIMALS = table("path,animal", "@,a", "@,a", "@,b", "@,b")
GRADES = table("path,label,grade", "@,a,0", "@,a,1", "@,b,2", "@,b,1")
SITES = table("", "@ a north", "@ a south", "@ b north", "@ b south")
DECIDED_BY_A_SETTING = [
    ("t.csv", SIGNS, {"absent_values": "-1"}, AABB, HAT),
    ("t.csv", SIGNS, {"unknown_values": "-1"}, AABB, {"hat": [1, -1, -1, 1]}),
    ("t.csv", SIGNS.replace(",1", ",-1"), {"absent_values": "-1"}, AABB, {"hat": [0] * 4}),
    ("t.csv", TWO_CLASSES, {"label_column": "Class"}, ["x", "y", "x", "z"], {}),
    ("t.csv", table("path,class,class id", "@,crane,1", "@,crane,2"), {"label_column": "class_id"}, ["1", "2"], {}),
    ("t.csv", ANIMALS, {"label_column": "animal"}, AABB, {}),
    ("t.csv", GRADES.replace("label", "id"), {"label_column": "grade"}, ["0", "1", "2", "1"], {}),
    ("t.csv", ANIMALS, {"label_column": "none"}, NONE, {}),
    ("t.csv", table("far,near,label", "x.png,@,a", "y.png,@,b"), {"image_column": "near"}, ["a", "b"], {}),
    ("t.csv", GRADES, {"ignore_columns": "gr*"}, AABB, {}),
    ("t.csv", GRADES, {"present_values": "1,2"}, AABB, {"grade": [0, 1, 1, 1]}),
    (
        "t.csv",
        GRADES,
        {"concept_columns": "grade::*,*"},
        AABB,
        {"grade::0": [1, 0, 0, 0], "grade::1": [0, 1, 0, 1], "grade::2": [0, 0, 1, 0]},
    ),
    (
        "t.txt",
        table("4\nhat bald ", "@  1 -1", "@ -1 -1", "@ -1 -1", "@  1  1"),
        {"absent_values": "-1"},
        NONE,
        HAT | {"bald": [0, 0, 0, 1]},
    ),
    ("t.txt", SITES, {"label_column": "2"}, AABB, {}),
    ("t.txt", SITES, {"label_column": "2,3"}, ["a north", "a south", "b north", "b south"], {}),
    ("t.txt", table("", "@,1,0", "@,1,1"), {"label_column": "3"}, ["0", "1"], {}),
    ("t.txt", table("", "7\ta\t@", "8\ta\t@", "9\tb\t@", "10\tb\t@"), {"label_column": "2"}, AABB, {}),
    ("t.txt", table("", "@ m.png a", "@ n.png b"), {"image_column": "1", "label_column": "3"}, ["a", "b"], {}),
]


@pytest.mark.parametrize(("name", "text", "layout", "classes", "concepts"), DECIDED_BY_A_SETTING)
def test_two_readings_are_refused_naming_the_setting_that_decides(folder, name, text, layout, classes, concepts):
    with pytest.raises(DataError, match=f"data.{next(iter(layout))} in training"):
        read(folder / name, text)
    assert read(folder / name, **layout) == (classes, concepts)


@pytest.mark.parametrize(
    ("cells", "layout", "concepts"),
    [
        (["x", "", "", "X"], {"present_values": "x", "absent_values": ""}, HAT),
        (["2", "1", "1.0", "yes"], {"present_values": [2], "absent_values": [1]}, HAT),
        (
            ["ja", "nein", "9", ""],
            {"present_values": "ja", "absent_values": "nein", "unknown_values": "9"},
            {"hat": [1, 0, -1, -1]},
        ),
        (
            ["cap", "fez", "", "cap"],
            {"concept_columns": "hat"},
            {"hat::cap": [1, 0, -1, 1], "hat::fez": [0, 1, -1, 0]},
        ),
        (["1", "0", "0", "1"], {"concept_columns": "none"}, {}),
    ],
)
def test_concept_cells_mean_what_the_settings_say(folder, cells, layout, concepts):
    text = table("path,label,hat", *(f"@,a,{cell}" for cell in cells))
    assert read(folder / "t.csv", text, **layout)[1] == concepts


@pytest.mark.parametrize(
    ("text", "layout", "message"),
    [
        (table("path,label,note", "@,a,", '@,a,"blurry', "@,b,", "@,b,"), {}, "line 3: a cell opens a quote"),
        (table("path,label,note", '@,a,"blurry', "@,a,", '@,b,5"', "@,b,"), {}, "line 2: a cell opens a quote"),
        ('image, label, note\n0, a, "blurry\n1, b, "dark\n', {}, "line 2: a cell opens a quote"),
        (table("path,label", "@,a", '@,"b'), {}, "line 3: a cell opens a quote"),
        (table("path,label,hat", "@,a,absent", "@,a,presnt", "@,b,absent"), {}, "line 3: 'presnt' under 'hat'"),
        (table("path,label,hat", "@,a,1", "@,a,ye"), {"concept_columns": "hat"}, "line 3: 'ye' under 'hat'"),
        (SIGNS.replace("a,-1", "a,0"), {"absent_values": "-1"}, "line 3: '0' under 'hat'"),
        (table("path,a,b", "@,1,0", "@,1,1"), {"label_column": "a,b"}, "line 3: the image has two classes"),
        ("path,a,b\n" + "x.png,1,0\ny.png,0,1\n" * 9 + "z.png,1,1\n", {}, "one-hot classes, but line 20 has 2"),
        (TWO_CLASSES, {"label_column": "lable"}, "no column is named 'lable'. Choose from 'path', 'label'"),
        (SIGNS, {"absent_values": "-1", "unknown_values": "-1.0"}, "another meaning"),
    ],
)
def test_mistakes_are_refused(folder, text, layout, message):
    (folder / "t.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        open_images(folder / "t.csv", layout=Layout(**layout))


def test_a_wrong_byte_deep_in_a_file_is_found_by_line(folder):
    (folder / "t.csv").write_bytes(b"path,label\n" + b"pics/0.png,a\n" * 5000 + b"pics/1.png,\xe9\n")
    with pytest.raises(DataError, match="line 5002: not UTF-8"):
        read(folder / "t.csv")


@pytest.mark.parametrize(
    ("rows", "classes", "notice"),
    [
        (["p1 @ a north", "p1 @ a south", "p2 @ b north"], ["a", "a", "b"], "ignored: field 1, field 4"),
        (["@\tred fox\tnorth", "@\tred panda\tnorth"], ["red fox", "red panda"], "ignored: field 3"),
        (["@ 3 north", "@ 3 south", "@ 4"], ["3", "3", "4"], "ignored: field 3"),
        (["@ red fox", "@ red panda", "@ owl"], ["red fox", "red panda", "owl"], "is read as one label"),
        (['@ "red fox"', '@ "red panda"'], ["red fox", "red panda"], "ignored: nothing"),
        (["@ 1 star", "@ 2 stars"], ["1 star", "2 stars"], "is read as one label"),
        (["@\t\ta", "@\tb"], ["a", "b"], "ignored: nothing"),
        (["1 @", "2 @"], [None, None], "ignored: field 1"),
        (["@ a", "# @ b", "@ c"], ["a", "c"], "ignored: line 3"),
    ],
)
def test_a_list_with_more_fields(folder, caplog, rows, classes, notice):
    assert read(folder / "t.txt", table("", *rows))[0] == classes
    assert notice in caplog.text


@pytest.mark.parametrize("mark", "\t,;")
def test_an_extra_field_does_not_slip_into_an_empty_label(folder, mark):
    with pytest.raises(DataError, match="line 3: a field is empty"):
        read(folder / "t.txt", table("", "@ a north", "@  south").replace(" ", mark))


def test_labels_with_spaces_that_are_their_folders_names(tmp_path, write_images):
    write_images(tmp_path, ["red_fox/1.png", "red_panda/1.png"])
    text = "red_fox/1.png red fox\nred_panda/1.png red panda\n"
    assert read(tmp_path / "t.txt", text)[0] == ["red fox", "red panda"]


def test_nothing_is_merged_or_dropped_unannounced(folder, caplog):
    text = table("May\n,path,label,fold,colour", "1,@,Cat,0,red", "2,@,cat,1,red", "3,@,NA,0,tan", "4,@,Dog,1,tan")
    assert read(folder / "t.csv", text) == (["Cat", "Cat", None, "Dog"], {})
    for notice in (
        "ignored: 'column 1', 'fold', 'colour' and line 1",
        "'Cat' = 'cat'",
        "'NA' is read as no class",
        "4 (1 without a class)",
        "'fold' hold yes or no",
        "group::value",
    ):
        assert notice in caplog.text
    assert read(folder / "t.csv", concept_columns="fold")[1] == {"fold": [0, 1, 0, 1]}


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        (table("path,label", "@,cat", "@,cat!"), "'cat', 'cat!' are separate classes"),
        (table("path,label,category", "@,a,x", "@,b,x"), "--label-column category"),
        (table("path,a,b", "@,1,0", "@,0,1", "@,0,0"), "If they are one-hot classes"),
    ],
)
def test_a_likely_slip_is_read_as_written_with_a_warning(folder, caplog, text, notice):
    read(folder / "t.csv", text)
    assert notice in caplog.text


def test_columns_that_only_happen_to_be_one_hot_stay_concepts_on_request(folder):
    (folder / "t.csv").write_text(table("id,path,a,b", "7,@,1,0", "8,@,0,1"))
    for layout in ({"label_column": "none"}, {"concept_columns": "*"}, {"concept_columns": "a,b"}):
        assert read(folder / "t.csv", **layout) == ([None, None], {"a": [1, 0], "b": [0, 1]})


def test_every_part_has_the_same_categories(folder):
    (folder / "t.csv").write_text(table("path,label,split,dots", "@,a,train,regular", "@,b,test,absent"))
    assert read(folder / "t.csv:test") == (["b"], {"dots::absent": [1], "dots::regular": [0]})
    assert read(folder / "t.csv:unlabelled")[0] == [None, None]


def test_images_beside_the_tables_folder_and_a_rival_folder(tmp_path, write_images, folder, caplog):
    write_images(tmp_path, ["images/1.png", "meta/keep.png"])
    assert read(tmp_path / "meta/t.csv", "path,label\n1.png,a\n")[0] == ["a"]
    assert "same names" not in caplog.text
    write_images(tmp_path, ["meta/t/1.png"])
    read(tmp_path / "meta/t.csv")
    assert f"but {tmp_path / 'images'} has files of the same names" in caplog.text


def test_a_path_that_exists_elsewhere_is_never_swapped_for_a_namesake(folder, tmp_path_factory, write_images):
    other = write_images(tmp_path_factory.mktemp("other"), FILES)
    (folder / "t.csv").write_text(table("path,label", f"{other}/@,a"))
    with pytest.raises(DataError, match="leaves the data folder"):
        read_image_table(folder / "t.csv", [folder])


@pytest.mark.parametrize(
    ("cells", "classes", "notice"),
    [
        ("a a b b", AABB, "classes from 'label'"),
        ("a a b", ["a", "a", "b", None], "no row for 1 images"),
        ("1 1 0 0", ["x", "x", "y", "y"], "repeats the class folders"),
        ("x x y y", ["x", "x", "y", "y"], "repeats the class folders"),
    ],
)
def test_a_folders_own_table(tmp_path, folder, write_images, caplog, cells, classes, notice):
    names = ["x/0.png", "x/1.png", "y/2.png", "y/3.png"]
    inner = write_images(tmp_path / "zip/inner", names)
    rows = "".join(f"{name},{cell}\n" for name, cell in zip(names, cells.split(), strict=False))
    (inner / "metadata.csv").write_text("file_name,label\n" + rows)
    assert read(inner)[0] == read(inner.parent)[0] == classes and notice in caplog.text
    assert read(tmp_path / "zip:folders")[0] == ["x", "x", "y", "y"]


@pytest.mark.parametrize(
    ("tops", "column", "cells"),
    [
        *(("xy", "note", cells) for cells in ("abab", "xxxy", "yyxx", "0101")),
        ("xy", "split", "abab"),
        ("xy", "patient_id", "abab"),
        (["train", "test"], "note", "abab"),
    ],
)
def test_an_own_table_overrules_only_folders_that_are_no_classes(tmp_path, write_images, cells, tops, column):
    names = [f"{tops[i // 2]}/{i}.png" for i in range(4)]
    rows = [f"{name},{cell},{'' if column == 'note' else name[0]}" for name, cell in zip(names, cells, strict=True)]
    (file := write_images(tmp_path, names) / "metadata.csv").write_text(
        "\n".join([f"file_name,category,{column}", *rows])
    )
    if (tops, column) == ("xy", "note"):
        with pytest.raises(DataError, match=r"disagree.*:folders.*metadata\.csv itself"):
            read(tmp_path)
        assert read(file)[0] == read(tmp_path, label_column="category")[0] == list(cells)
    else:
        assert read(tmp_path)[0] == list(cells)


@pytest.mark.parametrize(
    ("name", "text", "notice"),
    [
        ("coco.json", '{"file_name": "pics/0.png", "label": 1}', "'coco.json' may hold labels"),
        ("train.csv", ANIMALS, "'train.csv' may hold labels"),
    ],
)
def test_labels_in_a_folder_that_are_not_used_are_named(folder, caplog, name, text, notice):
    (folder / name).write_text(text)
    assert read(folder)[0] == ["pics"] * 4 and notice in caplog.text


def test_the_settings_reach_a_folders_own_table_in_any_letter_case(folder, caplog):
    (folder / "Metadata.CSV").write_text(ANIMALS)
    with pytest.raises(DataError, match="--label-column animal"):
        open_images(folder)
    assert sorted(open_images(folder, layout=Layout(label_column="animal")).labels) == [0, 0, 1, 1]
    assert "no effect" not in caplog.text


def test_images_in_a_folder_named_after_the_table(tmp_path, write_images):
    write_images(tmp_path, ["train_images/1.png"])
    assert read(tmp_path / "train.csv", "image_id,label\n1,a\n")[0] == ["a"]


def test_concept_tables_of_categories_and_of_numbered_classes(tmp_path, folder, caplog):
    (tmp_path / "t.csv").write_text('class,coat\n1,long\n"1,000",short\n,bare\n')
    found = read_concept_table(tmp_path / "t.csv")
    assert (found.keys, found.concepts.names) == (["1", "1,000"], ("coat::long", "coat::short"))
    assert "passing over line 4" in caplog.text
    assert found.concepts.values.tolist() == [[1, 0], [0, 1]] and found.concepts.groups == ("coat", "coat")


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("class,label,cap\na,0,1\nb,1,0\n", ["a", "b"]),
        ("cap,ClassId\n1,5\n0,7\n", ["5", "7"]),
        ("cap,species\nyes,a\nno,b\n", ["a", "b"]),
    ],
)
def test_a_concept_is_not_taken_for_a_concept_tables_classes(tmp_path, text, keys):
    (tmp_path / "t.csv").write_text(text)
    found = read_concept_table(tmp_path / "t.csv")
    assert (found.keys, found.concepts.names, found.concepts.values.tolist()) == (keys, ("cap",), [[1], [0]])


def test_two_spellings_of_a_concept_tables_row_must_agree(tmp_path):
    (tmp_path / "t.csv").write_text("class,cap\nred_fox,1\nRed Fox,0\n")
    with pytest.raises(DataError, match="lines 2 and 3: 'Red Fox' has two labellings"):
        read_concept_table(tmp_path / "t.csv")


def test_a_concept_table_of_words_without_a_header_is_refused(tmp_path):
    (tmp_path / "t.csv").write_text("a,yes,no\nb,no,yes\n")
    with pytest.raises(DataError, match="line 1: the header is missing"):
        read_concept_table(tmp_path / "t.csv")


def test_the_cache_follows_the_settings_and_the_reading_is_always_said(folder, caplog):
    (folder / "t.csv").write_text(SIGNS)
    for setting, total, packs in (("absent_values", 2, True), ("unknown_values", 0, True), ("absent_values", 2, False)):
        caplog.clear()
        assert open_images(folder / "t.csv", layout=Layout(**{setting: "-1"})).concepts.sum() == total
        assert ("Packing" in caplog.text) == packs
        assert "images from 'image_id'" in caplog.text and "classes from 'label'; concepts from 'hat'" in caplog.text


def test_the_flags_reach_pack(folder, tmp_path, capsys):
    (folder / "t.csv").write_text(SIGNS.replace("label", "kind"))
    command = ["pack", str(folder / "t.csv"), str(tmp_path / "out"), "--label-column", "kind"]
    assert main(command) == 2 and "--absent-values -1" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert main([*command, "--absent-values", "-1"]) == 0
    assert "4 images, 2 classes, 1 concept" in capsys.readouterr().out


def test_a_table_takes_about_the_memory_of_its_file(tmp_path):
    header = "path," + ",".join(f"c{k}" for k in range(20))
    (file := tmp_path / "t.csv").write_text(header + "".join(f"\n{i}.png" + ",yes,no" * 10 for i in range(4000)))
    tracemalloc.start()
    try:
        rows = read_table(file, ["path"]).rows
        assert tracemalloc.get_traced_memory()[0] < 2 * file.stat().st_size
    finally:
        tracemalloc.stop()
    assert len(rows) == 4000 and rows[-1] == (4001, ["3999.png", *["yes", "no"] * 10])


SPELLINGS = {1: ["1", "1.0", "Yes", "TRUE"], 0: ["0", "0,0", "no", "False"], -1: ["", "NA", "?"]}
CLASS_NAMES = ["cat", "big, red", 'the "best"', "a;b|c", "é", "1", "1,000", "photo", "label", "# one"]
CELL = st.sampled_from([(value, cell) for value, cells in SPELLINGS.items() for cell in cells])
ROW = st.tuples(st.sampled_from(CLASS_NAMES), CELL, CELL, st.text(' ab,;"\n\t', max_size=6).map(str.strip))
FIXTURES = settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])


@FIXTURES
@given(
    rows=st.lists(ROW, min_size=1, max_size=4),
    order=st.permutations(range(5)),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.sampled_from([[], [["Image"], []], [["Made in May", "", ""]]]),
)
def test_any_table_is_read_as_it_was_meant(folder, rows, order, delimiter, quoting, ending, encoding, title):
    body = [[file, name, hat[1], tie[1], note] for file, (name, hat, tie, note) in zip(FILES, rows, strict=False)]
    cells = [[row[i] for i in order] for row in [["path", "label", "hat", "tie", "note"], *body]]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending).writerows([*title, *cells])
    (folder / "t.csv").write_bytes(text.getvalue().encode(encoding))
    concepts = {"hat": [row[1][0] for row in rows], "tie": [row[2][0] for row in rows]}
    assert read(folder / "t.csv") == ([row[0] for row in rows], concepts)


@FIXTURES
@given(edits=st.lists(st.tuples(st.integers(20, 90), st.sampled_from('"",;\t\n\0 x')), min_size=1, max_size=3))
def test_a_damaged_table_is_refused_or_keeps_every_row(folder, edits):
    text = table("path,label,hat,note", "@,a,1,ok", "@,a,0,ok", "@,b,0,ok", "@,b,1,ok")
    for place, character in edits:
        text = text[:place] + character + text[place:]
    try:
        classes, _ = read(folder / "t.csv", text)
    except DataError as error:
        assert "t.csv" in str(error)
    else:
        assert len(classes) == 4
