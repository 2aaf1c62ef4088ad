import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import environment
from trainer.cli import main
from trainer.errors import InputError
from trainer.recipes import build_config, flatten, load_config, recipe_names


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_is_valid_and_survives_being_written(name):
    config = load_config(["--config", name, *["--data.source=own"] * (name in ("adapt", "finetune"))])
    assert "/" not in name or name.startswith(f"{config.method}/")
    assert config.run_dir == f"runs/{name}"
    assert build_config(yaml.safe_load(yaml.safe_dump(config.as_written()))) == config


def test_own_data_drops_the_demos_data():
    assert load_config([]).data.target == "demo:target"
    data = load_config(["--data.source", "photos"]).data
    assert (data.target, data.test, data.concepts, data.image_size) == (None, None, None, "auto")


@pytest.mark.parametrize(
    ("arguments", "method", "backbone"),
    [
        ("", "unified", "compact"),
        ("--config demo --unified.threshold 0.9", "unified", "compact"),
        ("--concept_uda.tau 0.5", "concept_uda", "small"),
        ("--config demo --method rce", "rce", "small"),
        ("--config {extending}", "concept_uda", "small"),
        ("--config {beside}", "concept_uda", "small"),
        ("--select source_validation", "unified", "compact"),
        ("--run_dir {begun}", "concept_uda", "small"),
        ("--data.source photos", "concept_uda", "auto"),
        ("--data.source photos --method unified", "unified", "auto"),
    ],
)
def test_the_defaults_suit_the_method_that_is_meant(tmp_path, arguments, method, backbone):
    (tmp_path / "mine.yaml").write_text("extends: demo\nconcept_uda: {tau: 0.5}")
    (tmp_path / "both.yaml").write_text("extends: [demo, config.yaml]")
    (tmp_path / "config.yaml").write_text("# A run's own settings.\nmethod: concept_uda\n")
    paths = {"extending": tmp_path / "mine.yaml", "beside": tmp_path / "both.yaml", "begun": tmp_path}
    config = load_config(["--run_dir", str(tmp_path / "new"), *arguments.format(**paths).split()])
    assert (config.method, config.backbone) == (method, backbone)
    assert bool(config.views.strong.convolve) == (method == "unified")


def test_flags_override_a_file_as_windows_saves_it(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_bytes("extends: demo\r\noptim:\r\n  lr: 1e-4\r\nsteps: 7\r\n".encode("utf-8-sig"))
    flags = ["--steps=9", "--batch-size", "4", "--run_dir", "1e3", "--data.source", "[no, 007]", "--data.test", "null"]
    config = load_config(["--config", str(file), *flags, "--views.train.scale", "[0.5, 1]", "--data.skip_broken"])
    assert (config.optim.lr, config.steps, config.batch_size, config.run_dir) == (1e-4, 9, 4, "1e3")
    assert (config.data.source, config.data.test, config.data.skip_broken) == (["no", "007"], None, True)
    assert config.views.train.at(32).scale == (0.5, 1.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--stpes 3", "Did you mean steps?"),
        ("--data.sorce x", "Did you mean data.source?"),
        ("--dta.source x", "Did you mean data.source?"),
        ("--lr 0.1", "Did you mean optim.lr?"),
        ("--concept_uda.lamda_d 1", "Did you mean concept_uda.lambda_d?"),
        ("--views.train.rotat 1", "Did you mean views.train.rotate?"),
        ("--method concept_udaa", "Did you mean concept_uda?"),
        ("--config concept_uda/mnist_usp_cpu", "Did you mean concept_uda/mnist_usps_cpu?"),
        ("--steps 0", "steps: Input should be greater than 0"),
        ("--steps many", "steps: Input should be a valid integer"),
        ("--steps", "--steps needs a value"),
        ("--optim.lr nan", "optim.lr: Input should be a finite number"),
        ("--data.image_size 2", "data.image_size: Input should be greater than or equal to 8"),
        ("--views.train.flip 2", "views.train: flip must be from 0 to 1"),
        ("--loader fast", "loader: Input should be 'auto', 'dali', 'workers' or 'memory'"),
        ("--data x", "data is"),
        ("--select validation", "needs data.shots or data.validation"),
        ("recipe.yaml", "is not a flag"),
    ],
)
def test_a_mistake_is_named(arguments, message, capsys):
    assert main(["train", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"), [("a: [", "not valid YAML"), ("- 1", "key: value"), ("extends: bad.yaml", "extends itself")]
)
def test_a_bad_recipe_is_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=f"bad.yaml .*{message}"):
        load_config(["--config", str(tmp_path / "bad.yaml")])


def test_help_explains_every_setting(capsys):
    assert main(["train", "--help"]) == 0
    text = capsys.readouterr().out
    for key in flatten(load_config([]).as_written()):
        assert f"--{key}" in text or f"--views.VIEW.{key.rpartition('.')[2]}" in text, key


def test_help_and_mistakes_do_not_wait_for_torch():
    code = (
        "import sys; from trainer.cli import main; main(['train', '--help']); main(['train', '--stpes=1']); "
        "main(['recipes']); sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True).returncode == 0


def test_a_run_folder_may_start_at_home():
    assert load_config(["--run_dir=~/runs/a"]).run_dir == str(Path.home() / "runs" / "a")
