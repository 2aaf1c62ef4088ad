import re
import shutil
import subprocess
import sys

from tests.support import REPOSITORY, environment, flags, metrics_of


def test_the_method_in_the_docs_is_one_file(task, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs" / "architecture.md").read_text(), re.DOTALL)
    for folder in ("trainer", "configs"):
        shutil.copytree(REPOSITORY / folder, tmp_path / folder)
    (tmp_path / "trainer" / "methods" / "entropy.py").write_text(code)
    arguments = flags(task, tmp_path / "run", {"method": "entropy", "entropy.weight": 0.3})
    command = [sys.executable, tmp_path / "trainer" / "main.py", *arguments]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert metrics_of(tmp_path / "run")["method"] == "entropy"
    assert "weight: 0.3" in (tmp_path / "run" / "config.yaml").read_text()
