import csv
from pathlib import Path

from trainer.commands.cli import main


def read(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def write(file, rows):
    with file.open("w", encoding="utf-8", newline="") as stream:
        table = csv.DictWriter(stream, rows[0])
        table.writeheader()
        table.writerows(rows)


def truth(row):
    return Path(row["path"]).parent.name


def command(*words):
    return main([str(word) for word in words])


def filled_sheet(run_dir, images, count, *flags, name="sheet.csv"):
    sheet = run_dir.with_name(name)
    assert command("audit", run_dir, images, "--count", count, "--out", sheet, *flags) == 0
    write(sheet, [row | {"label": truth(row)} for row in read(sheet)])
    return sheet


def audit(run_dir, images, count):
    sheet = filled_sheet(run_dir, images, count)
    assert command("audit", run_dir, "--labels", sheet) == 0
    return sheet
