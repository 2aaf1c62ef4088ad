"""The real pip, on an index of empty wheels in a folder."""

import os
import runpy
import subprocess
import sys
import zipfile

import pytest

from tests.support import REPOSITORY

SCRIPT = REPOSITORY / "tools" / "install_torch.py"
USUAL = ["torch-2.14.0", "torchvision-0.29.0"]
FOR_THE_CPU = ["torch-2.13.0+cpu", "torchvision-0.28.0+cpu"]


def add_wheel(index, name):
    project, version = name.split("-")
    (index / project).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(index / project / f"{name}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {project}\nVersion: {version}\n")
        wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}.dist-info/RECORD", "")
    links = (f'<a href="{file.name}">{file.name}</a>' for file in (index / project).glob("*.whl"))
    (index / project / "index.html").write_text(f"<!DOCTYPE html>{''.join(links)}")


@pytest.fixture
def bare(tmp_path):
    """An empty environment, whose Python finds pip and nothing else, on a machine without a GPU."""
    import pip

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (tmp_path / "only-pip").mkdir()
    (tmp_path / "only-pip" / "pip").symlink_to(pip.__path__[0])
    variables = {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_CACHE_DIR": "1"}
    variables |= {"PYTHONPATH": str(tmp_path / "only-pip"), "PATH": str(tmp_path / "venv/bin")}

    def install(wheels, variable):
        for name in wheels:
            add_wheel(tmp_path / "index", name)
        own = variables | {variable: (tmp_path / "index").as_uri()}
        subprocess.run([tmp_path / "venv/bin/python", SCRIPT], env=own, check=True)
        return sorted(path.stem for path in tmp_path.glob("venv/lib/*/site-packages/*.dist-info"))

    return install


@pytest.mark.parametrize(
    ("offered", "variable", "installed"),
    [
        (USUAL + FOR_THE_CPU, "PIP_INDEX_URL", FOR_THE_CPU),
        (USUAL + FOR_THE_CPU[:1], "PIP_INDEX_URL", []),
        (FOR_THE_CPU, "TORCH_INDEX", FOR_THE_CPU),
    ],
)
def test_cpu_builds_are_taken_where_an_index_has_both(bare, offered, variable, installed):
    assert bare(offered, variable) == installed


def test_uv_chooses_the_build_only_where_pip_has_no_indexes_of_its_own(monkeypatch):
    plan = runpy.run_path(str(SCRIPT))["plan"]
    monkeypatch.delenv("TORCH_INDEX", raising=False)
    monkeypatch.setitem(plan.__globals__, "output", lambda *_: "")
    assert plan()[-1][-3:] == ["--torch-backend=auto", "torch>=2.11", "torchvision>=0.26"]
    monkeypatch.setitem(plan.__globals__, "output", lambda *words: "global.index-url='file:///a'" * ("config" in words))
    assert plan() == []
