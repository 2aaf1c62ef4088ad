import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from data_shards import open_images
from data_shards.commands import main

REPOSITORY = Path(__file__).resolve().parents[2]
HELP_WITHOUT_HEAVY_IMPORTS = """
import runpy, sys
import data_shards
data_shards.DataError, data_shards.View(), data_shards.commands
sys.argv[1:] = ["pack", "--help"]
try:
    runpy.run_module("data_shards", run_name="__main__")
finally:
    assert not {"torch", "numpy", "PIL"} & set(sys.modules)
"""


def test_help_imports_nothing_heavy():
    assert b"--max-side" in subprocess.check_output([sys.executable, "-c", HELP_WITHOUT_HEAVY_IMPORTS], cwd=REPOSITORY)


def test_pack_then_inspect(pets, tmp_path, capsys):
    table, out, sheet = tmp_path / "concepts.csv", tmp_path / "out", tmp_path / "sheet.png"
    table.write_text("class,barks,[bold]odd\x1b[2J\ndog,1,0\ncat,0,\n")
    assert main(["pack", str(pets), str(out), "--concepts", str(table)]) == 0
    assert "4 images, 2 classes, 2 concepts, 1 shard" in capsys.readouterr().out

    assert main(["inspect", str(out), "--sheet", str(sheet)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    for row in (
        ["cat", "2"],
        ["barks", "2", "2", "0"],
        ["[bold]odd\\x1b[2J", "0", "2", "2"],
        ["Checksums:", "all", "match"],
    ):
        assert row in rows
    assert len(np.unique(np.asarray(Image.open(sheet)).reshape(-1, 3), axis=0)) > 10_000


def test_inspect_names_a_shard_with_one_wrong_bit(pets, tmp_path, capsys):
    main(["pack", str(pets), str(tmp_path / "out"), "--shard-size", "2"])
    data = bytearray((shard := tmp_path / "out/shard-00001.tar").read_bytes())
    data[2000] ^= 1
    shard.write_bytes(data)
    assert main(["inspect", str(tmp_path / "out")]) == 2
    assert "not matching their checksums: shard-00001.tar." in capsys.readouterr().err


def test_a_mistake_ends_with_status_2_and_writes_nothing(tmp_path, capsys):
    assert main(["pack", str(tmp_path / "nowhere"), str(tmp_path / "out")]) == 2
    assert "nowhere does not exist" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_flags_may_stand_between_the_paths(pets, tmp_path, write_images):
    more = write_images(tmp_path / "more", ["cat/5.png", "dog/6.png"])
    (table := tmp_path / "c.csv").write_text("class,barks\ncat,no\ndog,yes\n")
    assert main(["pack", str(pets), str(more), "--concepts", str(table), str(tmp_path / "out")]) == 0
    images = open_images(tmp_path / "out")
    assert (len(images), images.concept_names) == (6, ("barks",))


def test_a_sheet_replaces_only_an_earlier_sheet(pets, tmp_path):
    before = (pets / "dog/4.png").read_bytes()
    assert main(["inspect", str(pets), "--sheet", str(pets / "dog/4.png")]) == 2
    assert (pets / "dog/4.png").read_bytes() == before
    assert [main(["inspect", str(pets), "--sheet", str(tmp_path / "sheet.png")]) for _ in range(2)] == [0, 0]
