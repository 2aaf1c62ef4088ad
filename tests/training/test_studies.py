import csv
import json
import shutil
import statistics
from pathlib import Path

import pytest

from tests.support import REPOSITORY, environment, metrics_of, run
from trainer.commands.cli import main
from trainer.studies import running
from trainer.studies.plan import plan, read_study

GRID = """
methods: [source_target, {method: dann, name: "=D_A|N<b>%", settings: {dann.width: 8}}]
tasks: [photo_sketch_cpu, {task: amazon_webcam_cpu, name: A to W}]
seeds: [0, 1, 2]
"""


def jobs_of(file):
    return list(plan(read_study(Path(file)), Path(file), Path("runs/studies"), None))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])


def test_a_study_trains_survives_a_failed_run_and_resumes(task, capsys):
    Path("s.yaml").write_text(
        f"""
        methods: [source_target]
        tasks:
          - {{name: digits, settings: {{data: {{source: "{task}/source", test: "{task}/test"}}}}}}
          - {{name: lost, settings: {{data.source: nowhere}}}}
        seeds: [3]
        settings: {{steps: 2, batch_size: 4, data.target: null, views.train.scale: [0.5, 1]}}
        """
    )
    assert main(["study", "s.yaml", "--out=tables"]) == 1
    output = capsys.readouterr()
    assert "lost, seed 3 did not finish: data.source" in output.err and "Only 1 of 2 runs" in output.out
    (row,) = csv.DictReader(Path("tables/s.csv").read_text().splitlines())
    metrics = metrics_of(Path("runs/studies", row["run"]))
    assert float(row["Accuracy %"]) == pytest.approx(100 * metrics["target"]["accuracy"], abs=1e-4)
    assert (metrics["seed"], metrics["data"]["split_seed"]) == (3, 3)
    Path("s.yaml").write_text(Path("s.yaml").read_text().replace("- {name: lost", "# {"))
    assert main(["study", "s.yaml"]) == 0 and "training" not in capsys.readouterr().err


def test_tables_hold_means_and_spreads_and_names_stay_text():
    Path("s.yaml").write_text(GRID)
    jobs = jobs_of("s.yaml")
    assert len({job.folder for job in jobs}) == 12
    for number, job in enumerate(jobs):
        job.folder.mkdir(parents=True)
        (job.folder / "metrics.json").write_text(json.dumps({"target": {"accuracy": (number**2 % 17) / 20}}))
    assert main(["study", "s.yaml", "--out=."]) == 0
    sketch, webcam = ([5 * (number**2 % 17) for number in range(first, 12, 4)] for first in (1, 3))
    means = [(a + b) / 2 for a, b in zip(sketch, webcam, strict=True)]
    cells = [f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}" for values in (sketch, webcam, means)]
    (line,) = (line for line in Path("s.md").read_text().splitlines() if "=D_A" in line)
    assert [cell.strip() for cell in line[1:-1].split(" | ")] == [r"=D_A\|N\<b\>%", *cells]
    assert "they differ in target labels." in Path("s.md").read_text()
    latex = Path("s.tex").read_text()
    assert r"=D\_A" in latex and r"\%" in latex and cells[2].replace("±", r"$\pm$") in latex
    assert "'=D_A|N<b>%,A to W,,2," in Path("s.csv").read_text()


def test_small_values_keep_two_digits():
    Path("s.yaml").write_text("methods: [dann]\ntasks: [mnist_usps_cpu]\nseeds: [0, 1]\ncolumns: {Gap: gap}")
    for job, gap in zip(jobs_of("s.yaml"), (0.00002, 0.00004), strict=True):
        job.folder.mkdir(parents=True)
        (job.folder / "metrics.json").write_text(json.dumps({"gap": gap}))
    assert main(["study", "s.yaml", "--out=."]) == 0
    assert "0.000030 ± 0.000014" in Path("s.md").read_text() and ",4e-05," in Path("s.csv").read_text()


def test_published_figures_stand_only_beside_the_first_measure():
    Path("s.yaml").write_text("methods: [{method: dann, paper: '74.0'}]\ntasks: [mnist_usps]\ncolumns: {A: a, B: b}")
    (job,) = jobs_of("s.yaml")
    job.folder.mkdir(parents=True)
    (job.folder / "metrics.json").write_text(json.dumps({"a": 1, "b": 2}))
    assert main(["study", "s.yaml", "--out=."]) == 0
    first, second = Path("s.md").read_text().split("**B**")
    assert "74.0" in first and "74.0" not in second


def test_an_edited_study_shares_only_the_runs_that_are_the_same():
    Path("a.yaml").write_text(GRID)
    Path("b.yaml").write_text(GRID.replace("width: 8", "width: 9").replace("A to W", "renamed"))
    assert len({job.folder for job in jobs_of("a.yaml")} & {job.folder for job in jobs_of("b.yaml")}) == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("seeds:", "seed:"), "Did you mean seeds?"),
        (("[0, 1, 2]", "[0, 0]"), "a seed stands twice"),
        (("dann.width", "dann.widht"), "Did you mean dann.width?"),
        (("photo_sketch_cpu", "photo_skech"), "Did you mean photo_sketch?"),
        (("seeds:", "tasks:"), "gives tasks twice"),
        (("dann.width: 8", "dann.width: 8, dann: {width: 9}"), "gives dann.width twice"),
        (("dann.width", "seed"), "the study sets each run's seed"),
        (("methods", "# methods"), "give either methods"),
    ],
)
def test_a_mistake_is_found_before_any_run(change, message, capsys):
    Path("s.yaml").write_text(GRID.replace(*change))
    assert main(["study", "s.yaml"]) == 2
    assert message in capsys.readouterr().err and not Path("runs").exists()


def test_a_shared_setting_reaches_only_the_method_that_has_it(caplog):
    Path("s.yaml").write_text("methods: [cbm, dann]\ntasks: [mnist_usps_cpu]\nsettings: {dann.width: 8}")
    cbm, dann = jobs_of("s.yaml")
    assert dann.config.options["width"] == 8 and "dann.width" not in cbm.given and not caplog.records


def test_the_shipped_studies_are_valid():
    for file in (REPOSITORY / "benchmarks" / "studies").glob("*.yaml"):
        jobs = jobs_of(file)
        assert len({job.folder for job in jobs}) == len(jobs), file


def test_compare_shows_only_the_settings_that_differ(task, capsys):
    first = run(task, "a", {"steps": 2})
    run(task, "b", {"steps": 2, "optim.lr": 0.5, "data.test": task / "target"})
    capsys.readouterr()
    assert main(["compare", "a", "b"]) == 0
    settings, results = capsys.readouterr().out.split("Settings that differ")[1].split("Results")
    assert [line.split()[0] for line in settings.splitlines() if line[:1].strip()] == ["data.test", "optim.lr"]
    assert f"{first['target']['accuracy']:.1%}" in results and "not all scored on the same images" in results
    assert main(["compare", "a", "absent"]) == 2


def test_a_study_never_shows_a_run_on_data_that_has_changed(task, monkeypatch, capsys):
    def in_this_process(job, *_):
        assert main(["train", *(f"--{key}={value}" for key, value in job.given.items())]) == 0

    def folder():
        assert main(["study", "s.yaml"]) == 0
        return next(csv.DictReader(Path("runs/studies/s.csv").read_text().splitlines()))["run"]

    monkeypatch.setattr(running, "_train", in_this_process)
    shutil.copytree(task, "task")
    settings = "{steps: 1, batch_size: 4, data.source: task/source, data.test: task/test}"
    Path("s.yaml").write_text(f"methods: [source_target]\nsettings: {settings}")
    folders = [folder()]
    for images in ("source", "test"):
        file = min(Path("task", images, "one").iterdir())
        file.rename(Path("task", images, "two", file.name))
        folders.append(folder())
    assert len(set(folders)) == 3 and folder() == folders[-1]
    Path("runs/studies/s.md").write_text("My notes")
    assert main(["study", "s.yaml"]) == 2 and Path("runs/studies/s.md").read_text() == "My notes"
    Path("runs/studies/s.md").unlink()
    shutil.rmtree("task/source")
    assert main(["study", "s.yaml"]) == 2 and "cannot be checked against the data" in capsys.readouterr().err


def test_other_starting_weights_under_the_same_name_are_another_run():
    Path("s.yaml").write_text("methods: [dann]\ntasks: [mnist_usps]\nsettings: {network.weights: own.pt}")
    folders = set()
    for content in ("first", "second", "first"):
        Path("own.pt").write_text(content)
        folders.add(jobs_of("s.yaml")[0].folder)
    assert len(folders) == 2
