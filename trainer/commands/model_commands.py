"""The sub-commands that use a trained model. Heavy imports wait until one runs."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import data_shards
from data_shards.commands import add_layout_options
from trainer.errors import InputError

if TYPE_CHECKING:
    from trainer.explain.predictor import Predictor
    from trainer.storage.names import Suggestion

_DATA = "packed shards, or anything `pack` reads"


def add_model_commands(commands: Any) -> None:
    def add(name: str, run: Callable[[argparse.Namespace], int | None], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.add_argument("run_dir", type=Path, help="a run folder, its model folder or one of its checkpoints")
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        command.add_argument("--method", metavar="MODULE:CLASS", help="the run's method, if that is your own")
        command.set_defaults(run=run)
        return command

    evaluate = add("evaluate", _evaluate, "score a model on labelled images, as JSON")
    evaluate.add_argument("data", help=_DATA)
    evaluate.add_argument("--concepts", type=Path, help="a table of the true concepts, by class or by image")
    evaluate.add_argument("--interventions", action="store_true", help="add accuracy as concepts are corrected")

    predict = add("predict", _predict, "write each image's class, confidence and concepts to a CSV file")
    predict.add_argument("images", type=Path, nargs="+", help="image files or folders")
    predict.add_argument("--out", type=Path, required=True, help="the CSV file to write")
    predict.add_argument("--unfamiliar", action="store_true", help="add a column, higher for an image like no class")

    explain = add("explain", _explain, "show what each concept gives to an image's class, as JSON")
    explain.add_argument("image", type=Path)
    explain.add_argument("--label", help="explain this class in place of the predicted one")
    explain.add_argument(
        "--like",
        metavar="DATA",
        nargs="+",
        default=[],
        help="add these sets' best examples of the most relevant concept",
    )

    intervene = add("intervene", _intervene, "set concepts by name and show the answer before and after, as JSON")
    intervene.add_argument("image", type=Path)
    intervene.add_argument(
        "settings", metavar="CONCEPT=VALUE", nargs="+", help="yes, no, a number, or a column's value"
    )

    prototypes = add("prototypes", _prototypes, "list the images that show each concept most strongly, as JSON")
    prototypes.add_argument("data", nargs="+", help=_DATA)
    prototypes.add_argument("--count", type=int, default=5, help="images per concept (default: 5)")

    diagnose = add("diagnose", _diagnose, "show signs of whether the model adapted, without target labels, as JSON")
    diagnose.add_argument("source", help=_DATA)
    diagnose.add_argument("target", help=_DATA)
    diagnose.add_argument("--concepts", type=Path, help="a table of the source's concepts")

    locate = add("locate", _locate, "draw where in an image the concepts that decided its class are")
    locate.add_argument("image", type=Path)
    locate.add_argument("--out", type=Path, required=True, help="the PNG file to write")
    locate.add_argument("--concept", action="append", default=[], help="show this one instead; may be repeated")

    suggest = add("suggest", _suggest, "pick the images most worth labelling, as a CSV file to fill in")
    suggest.add_argument("images", help=f"images of the new domain: {_DATA}")
    suggest.add_argument("--count", type=int, default=50, help="how many to pick (default: 50)")
    suggest.add_argument("--out", type=Path, required=True, help="the CSV file to write")
    suggest.add_argument("--doubtful", type=Path, metavar="FILE", help="write all doubtful source labels to this CSV")

    for command in (evaluate, explain, prototypes, diagnose, suggest):
        command.add_argument("--root", type=Path, default=Path("data"), help="where named sets lie (default: data)")
        add_layout_options(command)

    name = add("name", _name, "name discovered concepts for good, or without OLD=NEW have names suggested")
    name.add_argument("names", metavar="OLD=NEW", nargs="*")
    name.add_argument("--accept", metavar="CONCEPT", nargs="*", help="take the suggestions for these, or for all")
    name.add_argument("--vocabulary", type=Path, metavar="FILE", help="suggest from these phrases, one a line")
    name.add_argument("--images", help=f"suggest by these images, in place of the run's own: {_DATA}")
    name.add_argument("--text_model", help="a SigLIP or a CLIP (default: the run's)")

    report = add("report", _report, "write one HTML file that explains the model and works offline")
    report.add_argument("--out", type=Path, required=True, help="the HTML file to write")
    for setting in ("root", "source", "target", "test", "concepts"):
        report.add_argument(f"--{setting}", help=f"in place of the run's data.{setting}")

    export = add("export", _export, "write the model as a file that runs without conceptshift")
    export.add_argument("--out", type=Path, required=True, help="FILE.onnx, or FILE.pt2 for torch.export")


def _load(arguments: argparse.Namespace, device: str | None = None) -> "Predictor":
    from trainer.plumbing.progress import waiting

    with waiting("Opening the model", shown=os.environ.get("RANK", "0") == "0"):
        from trainer.explain.predictor import Predictor

        return Predictor.open(arguments.run_dir, device or arguments.device, arguments.method)


def _show(value: Any) -> None:
    print(json.dumps(value, indent=2, default=dataclasses.asdict), flush=True)


def _say_written(out: Path) -> None:
    """Not on the standard output if the file itself may have gone there."""
    print(f"Wrote {out}", file=sys.stdout if out.is_file() and not out.is_symlink() else sys.stderr)


def _pairs(words: list[str], form: str, split: Callable[[str, str], tuple[str, str, str]]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        left, sign, right = split(word, "=")
        if not sign:
            raise InputError(f"{word!r} is not of the form {form}.")
        if pairs.setdefault(left, right) != right:
            raise InputError(f"{left!r} is given both {pairs[left]!r} and {right!r}. Give it one.")
    return pairs


def _open(
    model: "Predictor", arguments: argparse.Namespace, spec: str, concepts: Path | None = None
) -> "data_shards.ImageSet":
    return model.image_set(spec, root=arguments.root, concepts=concepts, layout=data_shards.Layout.of(arguments))


def _evaluate(arguments: argparse.Namespace) -> None:
    data_shards.check_spec(arguments.data, arguments.root)
    model = _load(arguments)
    images = _open(model, arguments, arguments.data, arguments.concepts)
    curves = {"interventions": model.intervention_curves(images)} if arguments.interventions else {}
    _show(model.evaluate(images) | curves)


def _predict(arguments: argparse.Namespace) -> int:
    device = arguments.device
    if device is None and "LOCAL_RANK" in os.environ:
        from trainer.distributed.devices import choose_device
        from trainer.distributed.threads import share_cores

        share_cores(None, device := choose_device())
    model = _load(arguments, device and str(device))

    from trainer.prediction.table import write_predictions

    return 1 if write_predictions(model, arguments.images, arguments.out, arguments.unfamiliar) else 0


def _explain(arguments: argparse.Namespace) -> None:
    model = _load(arguments)
    explanation = model.explain(arguments.image, arguments.label)
    result = dataclasses.asdict(explanation)
    if arguments.like:
        sets = {spec: _open(model, arguments, spec) for spec in arguments.like}
        result["prototypes"] = {spec: model.prototypes(sets[spec])[explanation.most_relevant] for spec in sets}
    _show(result)


def _intervene(arguments: argparse.Namespace) -> None:
    _pairs(arguments.settings, "CONCEPT=VALUE", str.rpartition)
    model = _load(arguments)

    def split(word: str, sign: str) -> tuple[str, str, str]:
        """A concept's name may hold the sign, and so may a column's value."""
        return parts if (parts := word.partition(sign))[0] in model.categories else word.rpartition(sign)

    after = model.intervene(arguments.image, _pairs(arguments.settings, "CONCEPT=VALUE", split))
    _show({"before": model.predict(arguments.image)[0], "after": after})


def _prototypes(arguments: argparse.Namespace) -> None:
    if arguments.count < 1:
        raise InputError("--count must be at least 1.")
    model = _load(arguments)
    sets = {spec: _open(model, arguments, spec) for spec in arguments.data}
    _show({spec: model.prototypes(images, arguments.count) for spec, images in sets.items()})


def _diagnose(arguments: argparse.Namespace) -> None:
    model = _load(arguments)
    source = _open(model, arguments, arguments.source, arguments.concepts)
    diagnosis = model.diagnose(source, _open(model, arguments, arguments.target))
    _show({name: value for name, value in vars(diagnosis).items() if name not in ("source", "target")})


def _locate(arguments: argparse.Namespace) -> None:
    _load(arguments).locate(arguments.image, arguments.out, arguments.concept)
    _say_written(arguments.out)


def _suggest(arguments: argparse.Namespace) -> None:
    from trainer.explain.suggesting import write_suggestions
    from trainer.storage.outputs import check_is_no_input

    if arguments.count < 1:
        raise InputError("--count must be at least 1.")
    for flag, file in (("--out", arguments.out), ("--doubtful", arguments.doubtful)):
        if file:
            check_is_no_input(file, [arguments.images, arguments.root / arguments.images], flag)
    data_shards.check_spec(arguments.images, arguments.root)
    model = _load(arguments)
    write_suggestions(
        model, _open(model, arguments, arguments.images), arguments.count, arguments.out, arguments.doubtful
    )


def _name(arguments: argparse.Namespace) -> None:
    names = _pairs(arguments.names, "OLD=NEW", str.partition)
    model = _load(arguments, "cpu" if names else None)
    for concept in arguments.accept or []:
        model.concept_column(concept)
    if not names or arguments.accept is not None or arguments.vocabulary:
        offers = _suggested_names(model, arguments)
        if arguments.accept is None and not names:
            for concept, offer in offers.items():
                print(f"{concept}: {offer.name}?  (suggested; fit {offer.fit:.2f})")
            print("The fit is an AUC: 0.5 by chance, 1 at best. Add --accept to take these names, or give OLD=NEW.")
            return
        for concept in [] if arguments.accept is None else arguments.accept or offers:
            if concept not in offers:
                raise InputError(f"No name is suggested for {concept!r}. Give one as OLD=NEW.")
            names.setdefault(concept, offers[concept].name)
    model.name_concepts(names)
    print("\n".join(model.concept_names))


def _suggested_names(model: "Predictor", arguments: argparse.Namespace) -> dict[str, "Suggestion"]:
    from trainer.storage.names import read_suggestions
    from trainer.storage.run_data import open_run_data

    is_new = arguments.vocabulary or arguments.images or arguments.text_model
    if not is_new and read_suggestions(model.folder, model.description.weights_sha256):
        return model.suggested_names
    if arguments.images:
        images = model.image_set(arguments.images)
    else:
        try:
            splits = open_run_data(model.run_dir, model.description, {}).splits
        except InputError as error:
            raise InputError(f"The images of {model.run_dir} were not found. Give some with --images.") from error
        images = splits.target or splits.source
    return model.suggest_names(images, arguments.vocabulary, arguments.text_model)


def _report(arguments: argparse.Namespace) -> None:
    given = {name: getattr(arguments, name) for name in ("root", "source", "target", "test", "concepts")}
    changes = {name: value for name, value in given.items() if value is not None}
    _load(arguments).report(arguments.out, **changes)
    _say_written(arguments.out)


def _export(arguments: argparse.Namespace) -> None:
    _load(arguments, "cpu").export(arguments.out)
    _say_written(arguments.out)
