import shutil

import pytest

from tests.support import TINY_RUN, run


@pytest.fixture(scope="session")
def tiny_run(task, tmp_path_factory):
    run(task, folder := tmp_path_factory.mktemp("tiny"), TINY_RUN)
    return folder


@pytest.fixture
def copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "copy")


@pytest.fixture(scope="session")
def picture(task):
    return min(task.glob("test/*/*.png"))
