import shutil

import pytest

from tests.support import AWKWARD_CLASS, AWKWARD_CONCEPT, AWKWARD_FILE, CONCEPTS, run


@pytest.fixture(scope="session")
def awkward_task(task, tmp_path_factory):
    """The small task, with names that would run as markup or formulas if they were not kept as text."""
    root = shutil.copytree(task, tmp_path_factory.mktemp("awkward") / "task")
    for domain in ("source", "target", "test"):
        (root / domain / "zero").rename(root / domain / AWKWARD_CLASS)
    for number, file in enumerate(sorted((root / "test").rglob("*.png"))):
        file.rename(file.with_name(f"{AWKWARD_FILE}{number}.png"))
    table = CONCEPTS.replace("zero", AWKWARD_CLASS).replace("round", AWKWARD_CONCEPT).replace("0,,1", "0,0,1")
    (root / "concepts.csv").write_text(table, encoding="utf-8")
    return root


@pytest.fixture(scope="session")
def runs(awkward_task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    shared = {"batch_size": 16, "optim.lr": 0.003}
    run(awkward_task, folder / "concept_uda", shared | {"steps": 120, "concept_uda.embedding_size": 32})
    run(awkward_task, folder / "rce", shared | {"steps": 20, "method": "rce", "data.shots": 1, "rce.concepts": 13})
    run(awkward_task, folder / "source_target", {"method": "source_target", "data.test": "null"})
    run(awkward_task, folder / "unified", {"method": "unified", "backbone": "compact"})
    return folder


@pytest.fixture(scope="session")
def image(awkward_task):
    return sorted((awkward_task / "source" / "one").iterdir())[0]
