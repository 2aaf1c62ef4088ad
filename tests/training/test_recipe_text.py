"""No setting is dropped or changed unseen, and no recipe can hang or crash its reader."""

import contextlib
import logging

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.commands.cli import main
from trainer.errors import InputError
from trainer.recipes.loading import load_config
from trainer.recipes.text import RecipeReader

SURPRISES = "2024_01 010 0x1F 1e3 1.10 1:30 no ON true .inf .nan 2026-01-02 2026-13-45 = +1 0b1 ~old".split()  # noqa: SIM905
TEXT = st.sampled_from(SURPRISES) | st.text("a1_.:-#&*!|>%@,[]{}'\"\\ \t\n\x85é輪🙂", min_size=1)
SETTINGS = st.fixed_dictionaries(
    {"data.source": TEXT},
    optional={
        "data.target": TEXT | st.none(),
        "data.extra_classes": st.lists(TEXT, max_size=3),
        "data.skip_broken": st.booleans(),
        "seed": st.integers(0, 2**32 - 1),
        "optim.lr": st.floats(1e-30, 1e30),
        "views.train.flip": st.floats(0, 1),
        "views.train.squash": st.booleans(),
    },
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("recipes") / "mine.yaml"


def load(file, text, *flags):
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(["--config", str(file), *flags])


def nested(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


@pytest.mark.parametrize("text", SURPRISES)
def test_text_stays_as_written(file, text):
    config = load(file, f"run_dir: {text}\ndata:\n  source: {text}\n  absent_classes: [{text}, null]")
    assert (config.run_dir, config.data.source, config.data.absent_classes) == (text, text, [text, "null"])


@pytest.mark.parametrize(("text", "number"), [("010", 10), ("1_000", 1000), ("1.0e+3", 1000), ("0x10", 16), ("5.0", 5)])
def test_numbers_are_read_as_people_mean_them(file, text, number):
    assert load(file, f"extends: demo\nsteps: {text}").steps == number


@given(SETTINGS, st.booleans(), st.sampled_from([None, True, False]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_what_pyyaml_writes_is_read_back(file, values, grouped, flow, encoding):
    tree = {}
    for key, value in values.items():
        group, _, rest = key.partition(".")
        (tree.setdefault(group, {}) if grouped and rest else tree)[rest if grouped and rest else key] = value
    config = load(file, yaml.safe_dump(tree, default_flow_style=flow).encode(encoding))
    for key, value in values.items():
        found = config
        for name in key.split("."):
            found = getattr(found, name)
        assert found == value


@given(SETTINGS, st.data())
def test_any_setting_given_twice_is_refused_with_both_lines(file, values, data):
    key = data.draw(st.sampled_from(list(values)))
    entries = [{name: value} for name, value in values.items()]
    entries.append(data.draw(st.sampled_from([{key: values[key]}, nested(key, values[key])])))
    lines = [yaml.safe_dump(entry, default_style='"', default_flow_style=True, width=10**6) for entry in entries]
    with pytest.raises(
        InputError, match=f"{key} twice, in line {list(values).index(key) + 1} and in line {len(lines)}"
    ):
        load(file, "\n".join(line.strip()[1:-1] for line in lines))


PIECES = [*"[]{},?|>#'\"\\\t\0é-", ": ", "\n", "\n  ", "- ", "&a ", "*a", "<<: ", "!!set ", "!x ", "---\n", "%YAML 9"]
PIECES += ["\\U99999999", "\\ud800", "null", "~x", "1", "a.b", "x" * 300]
KEYS = ["data", "data.source", "extends", "method", "run_dir", "steps", "unified", "views.target", "options", "<<", "."]
LINES = st.tuples(st.sampled_from(KEYS), st.lists(st.sampled_from(PIECES + KEYS), max_size=5).map("".join))


@settings(max_examples=150)
@given(st.lists(LINES.map(": ".join), max_size=3).map("\n".join) | st.binary(max_size=30))
def test_any_file_gives_settings_or_a_short_message(file, text):
    try:
        assert load(file, text, "--data.source=photos").data.source == "photos"
    except InputError as error:
        assert len(str(error)) < 1000


def _multiplied(first, repeat):
    return "\n".join([f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} {repeat(f'*a{n}')}" for n in range(9))])


BAD = {
    "two blocks": ("optim:\n  lr: 1\nsteps: 2\noptim:\n  name: sgd", "optim twice, in line 1 and in line 4"),
    "a group and its key": ("views.train.flip: 1\nviews: {}", "views twice, in line 1 and in line 2"),
    "deep lists": ("a: " + "[" * 2000 + "]" * 2000, "more than 8 deep in line 1"),
    "deep groups": ("a: " + "{a: " * 2000 + "}" * 2000, "more than 8 deep"),
    "deep dots": ("a." * 400 + "a: 1", "more than 8 deep"),
    "alias to itself": ("data: &a {source: *a}", "holds itself"),
    "list in itself": ("data.source: &a [*a]", "inside a list"),
    "merge of itself": ("data: &a {<<: *a}", "holds itself"),
    "multiplied lists": (_multiplied("[x]", lambda a: f"[{', '.join([a] * 9)}]"), "inside a list"),
    "multiplied groups": (_multiplied("{x: 1}", lambda a: f"{{{', '.join(f'{k}: {a}' for k in 'bcdefg')}}}"), "large"),
    "multiplied merges": (_multiplied("{x: 1}", lambda a: f"{{<<: [{', '.join([a] * 9)}]}}"), "too large"),
    "multiplied text": (f"a: &a {'x' * 50_000}\nb: [*a, *a, *a]", "100,000 characters"),
    "long": ("# a comment\n" * 10_000, "100,000 characters"),
    "many values": (f"data.source: [{'a,' * 5000}]", "4,000 keys and values"),
    "many parents": (f"extends: [{'adapt,' * 40}]", "32 files"),
    "python": ("views.train.scale: !!python/tuple [0.5, 1]", "the tag !!python/tuple in line 1"),
    "latin-1": ("data.source: café".encode("latin-1"), "Save it as UTF-8"),
    "two documents": ("steps: 1\n---\nsteps: 2", "another document (line 2)"),
    "escape": ('run_dir: "runs\\0"', "single quotes"),
    "yes for a number": ("extends: demo\nviews.train.flip: yes", "views.train.flip: Input should be a valid number"),
    "endless digits": ("extends: demo\nsteps: " + "1" * 90_000, "steps: Unable to parse"),
    "sexagesimal": ("extends: demo\nsteps: 1:30", "steps: Input should be a valid integer"),
    "emptied method": ("extends: finetune\nunified:\n  # ramp: 1", "unified is empty"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_recipe_is_refused_with_its_cause(file, case):
    text, message = BAD[case]
    with pytest.raises(InputError) as refusal:
        load(file, text)
    assert message in str(refusal.value)


def test_aliases_and_merges_mean_what_they_do_to_pyyaml(file):
    text = "a: &a {x: p, y: q}\nb: &b {y: r, z: s}\nc: {x: t, <<: [*a, *b]}\nd: *b\ne: !!str null"
    file.write_text(text)
    expected = yaml.safe_load(text)
    flat = {"e": expected.pop("e")} | {f"{group}.{k}": v for group, part in expected.items() for k, v in part.items()}
    assert RecipeReader().settings(file) == flat


def test_the_last_word_on_a_group_wins(file):
    file.with_name("first.yaml").write_text("extends: demo\nviews.target.rotate: 3")
    off = "extends: first.yaml\nviews.target: null"
    assert load(file, off).views.target is None
    assert load(file, off, "--views.target.rotate=5").views.target.rotate == 5
    assert load(file, "extends: demo\nviews.target: null", "--views.target.rotate=5").views.target.rotate == 5


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        *((f"--data.{key}=x", "--data.source is not") for key in ("target", "test", "labelled", "validation")),
        ("--data.source=" + "[" * 2000 + "]" * 2000, "more than 8 deep"),
        ("--" + "a." * 2000 + "a=1", "nested that deep"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_flags_are_refused(flag, message, capsys):
    assert main(["train", flag]) == 2
    assert message in capsys.readouterr().err


@contextlib.contextmanager
def warnings_of(caplog):
    """The command line stops its loggers from propagating."""
    logger = logging.getLogger("trainer.recipes.loading")
    logger.addHandler(caplog.handler)
    yield
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ("--data.source x --rce.beta 0.9", "adapt, which ignores --rce.beta"),
        ("--config {file}", "ignores unified.tau in {file}"),
        ("--steps 3 --steps 4", "--steps is given twice: 4 replaces 3"),
        ("--config demo --data.target x", "data.test, demo:test, is left out"),
        ("--data.concepts t.csv", "the demo's digits"),
        ("--config demo --data.target x --data.test null", None),
        ("--config {file} --method unified", None),
        ("--method rce --data.source x", None),
        ("--data.target demo:target --data.test null", None),
    ],
)
def test_what_goes_unused_is_named(file, caplog, arguments, warning):
    file.write_text("data.source: x\nunified: {tau: 1}")
    with warnings_of(caplog):
        load_config(arguments.format(file=file).split())
    assert warning.format(file=file) in caplog.text if warning else not caplog.text
