import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image

from tests.support import environment
from trainer.commands.cli import main
from trainer.errors import InputError
from trainer.methods import method_files
from trainer.recipes.catalogue import RECIPES, preset_names
from trainer.recipes.loading import build_config, flatten, load_config, recipe_names


def test_every_method_has_a_valid_recipe_in_every_family_of_tasks():
    tasks = "mnist_svhn usps_mnistm_cpu cartoon_art sketch_photo_cpu dslr_amazon cub_waterbirds skin56_skin12"
    tasks += " officehome_real_art domainnet126_sketch_real domainnet345_quickdraw_infograph visda_real_synthetic"
    for method, task in itertools.product(method_files(), tasks.split()):
        config = load_config(["--config", f"{method}/{task}"])
        assert (config.method, config.run_dir) == (method, f"runs/{method}/{task}")
        assert build_config(config.as_written()) == config
        takes_shots = '"labelled"' in method_files()[method].read_text()
        assert takes_shots or not (config.data.shots or config.data.labelled), (method, task)


def test_every_preset_and_file_is_valid_and_survives_being_written():
    for name in [*preset_names(), *(name for name in recipe_names() if (RECIPES / f"{name}.yaml").exists())]:
        config = load_config(["--config", name, "--task", "photo_sketch"])
        assert build_config(yaml.safe_load(yaml.safe_dump(config.as_written()))) == config


def test_a_task_and_a_preset_need_no_file(tmp_path):
    named = load_config(["--config", "dann/webcam_amazon_cpu"])
    assert load_config(["--method=dann", "--task=webcam_amazon_cpu"]) == named
    assert load_config([f"--config={RECIPES}/dann/webcam_amazon_cpu.yaml"]) == named
    (tmp_path / "mine.yaml").write_text("method: dann\ntask: webcam_amazon_cpu\nrun_dir: runs/dann/webcam_amazon_cpu")
    assert load_config([f"--config={tmp_path}/mine.yaml"]) == named
    assert (
        load_config(["--config=adapt/webcam_amazon_cpu"]).optim == load_config(["--config=adapt/webcam_amazon"]).optim
    )
    (tmp_path / "mine.yaml").write_text("extends: rce/domainnet126_real_sketch\ntask: mnist_usps")
    for arguments in (
        ["--config=rce/domainnet126_real_sketch", "--task=mnist_usps"],
        [f"--config={tmp_path}/mine.yaml"],
    ):
        data = load_config(arguments).data
        assert (data.source, data.test, data.labelled, data.image_size) == ("mnist:train", "usps:test", None, 224)
    chosen = load_config(["--config=unified_vit", "--task=dslr_webcam", "--data.test=null"])
    assert (chosen.data.target, chosen.data.test) == ("office31/webcam", None) and "vit_large" in chosen.backbone


def test_recipes_lists_names_tasks_and_presets(capsys):
    for arguments, line in (
        ("vit art_real", "unified/officehome_art_real_vit"),
        ("--tasks", "amazon_webcam"),
        ("--presets", "common/pacs_cpu"),
    ):
        assert main(["recipes", *arguments.split()]) == 0
        assert line in capsys.readouterr().out.split()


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
        ("--data.source photos", "adapt", "auto"),
        ("--data.source photos --concept_uda.tau 0.5", "concept_uda", "auto"),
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


def test_a_recipes_test_set_is_not_scored_for_another_target():
    assert load_config(["--config=demo", "--data.target=mine"]).data.test is None


def test_the_method_suits_the_users_images(task, tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (90, 70), (len(name), ord(name[0]), 0)).save(tmp_path / name / "1.png")
    chosen = [load_config([f"--data.source={source}"]) for source in (tmp_path, task / "source")]
    assert [(config.method, config.run_dir) for config in chosen] == [
        ("adapt", "runs/adapt"),
        ("unified", "runs/unified"),
    ]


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
        ("--adapt.strategy auto", "no setting adapt.strategy.\n"),
        ("--lr 0.1", "Did you mean optim.lr?"),
        ("--concept_uda.lamda_d 1", "Did you mean concept_uda.lambda_d?"),
        ("--views.train.rotat 1", "Did you mean views.train.rotate?"),
        ("--method concept_udaa", "Did you mean concept_uda?"),
        ("--config concept_uda/mnist_usp_cpu", "Did you mean concept_uda/mnist_usps_cpu?"),
        ("--task photo_skech", "Did you mean photo_sketch?"),
        ("--task photo_sketch --method dan", "Did you mean dann?"),
        ("--config comparison --task nothing", "recipes --tasks"),
        ("--config dann/officehome_art_real_vit", "neither a file nor a shipped recipe"),
        ("--method my.py:Mine", "without .py"),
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
        "import sys; from trainer.commands.cli import main; main(['train', '--help']); main(['train', '--stpes=1']); "
        "main(['recipes']); sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True).returncode == 0


def test_a_run_folder_may_start_at_home():
    assert load_config(["--run_dir=~/runs/a"]).run_dir == str(Path.home() / "runs" / "a")
