"""The sub-commands that use a trained model. Heavy imports wait until one runs."""

import argparse
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import data_shards
from trainer.commands.explaining_commands import add_explaining_commands
from trainer.commands.labelling_commands import add_labelling_commands
from trainer.commands.model_arguments import (
    DATA,
    add_data_options,
    add_model_command,
    load,
    open_set,
    read_pairs,
    say_written,
    show,
)
from trainer.errors import InputError

if TYPE_CHECKING:
    from trainer.explain.predictor import Predictor
    from trainer.storage.names import Suggestion


def add_model_commands(commands: Any) -> None:
    add = functools.partial(add_model_command, commands)
    evaluate = add("evaluate", _evaluate, "score a model on labelled images, as JSON")
    evaluate.add_argument("data", help=DATA)
    evaluate.add_argument("--concepts", type=Path, help="a table of the true concepts, by class or by image")
    evaluate.add_argument("--interventions", action="store_true", help="add accuracy as concepts are corrected")

    predict = add("predict", _predict, "write each image's class, confidence and concepts to a CSV file")
    predict.add_argument("images", type=Path, nargs="+", help="image files, folders, or anything that `pack` reads")
    predict.add_argument("--out", type=Path, required=True, help="the CSV file to write")
    predict.add_argument("--unfamiliar", action="store_true", help="add a column, higher for an image like no class")
    predict.add_argument(
        "--max-error",
        type=float,
        metavar="SHARE",
        help="after an audit: add `accepted`, 1 for answers that are wrong at most so often",
    )
    predict.add_argument(
        "--coverage",
        type=float,
        metavar="SHARE",
        help="after an audit: add `label_set`, classes that hold the true one so often",
    )

    predict.add_argument(
        "--precision",
        choices=("auto", "fp32", "bf16"),
        default="auto",
        help="bf16 is faster, and rounds more; auto takes it for a frozen backbone on a GPU",
    )

    prototypes = add("prototypes", _prototypes, "list the images that show each concept most strongly, as JSON")
    prototypes.add_argument("data", nargs="+", help=DATA)
    prototypes.add_argument("--count", type=int, default=5, help="images per concept (default: 5)")

    diagnose = add("diagnose", _diagnose, "estimate the terms of a bound on the target's error, as JSON")
    diagnose.add_argument("source", help=DATA)
    diagnose.add_argument("target", help=DATA)
    diagnose.add_argument("--concepts", type=Path, help="a table of the source's concepts")

    for command in (evaluate, prototypes, diagnose):
        add_data_options(command)

    name = add("name", _name, "name discovered concepts for good, or without OLD=NEW have names suggested")
    name.add_argument("names", metavar="OLD=NEW", nargs="*")
    name.add_argument("--accept", metavar="CONCEPT", nargs="*", help="take the suggestions for these, or for all")
    name.add_argument("--vocabulary", type=Path, metavar="FILE", help="suggest from these phrases, one a line")
    name.add_argument("--images", help=f"suggest by these images, in place of the run's own: {DATA}")
    name.add_argument("--text_model", help="a SigLIP or a CLIP (default: the run's)")

    export = add("export", _export, "write the model as a file that runs without conceptshift")
    export.add_argument("--out", type=Path, required=True, help="FILE.onnx, or FILE.pt2 for torch.export")
    add_explaining_commands(commands)
    add_labelling_commands(commands)


def _evaluate(arguments: argparse.Namespace) -> None:
    data_shards.check_spec(arguments.data, arguments.root)
    model = load(arguments)
    images = open_set(model, arguments, arguments.data, arguments.concepts)
    curves = {"interventions": model.intervention_curves(images)} if arguments.interventions else {}
    show(model.evaluate(images) | curves)


def _predict(arguments: argparse.Namespace) -> int:
    device = arguments.device
    if device is None and "LOCAL_RANK" in os.environ:
        from trainer.distributed.devices import choose_device
        from trainer.distributed.threads import share_cores

        share_cores(None, device := choose_device())
    model = load(arguments, device and str(device))

    from trainer.distributed.allocator import keep_freed_memory
    from trainer.prediction.table import write_predictions

    keep_freed_memory()
    asked = arguments.unfamiliar, arguments.max_error, arguments.coverage, arguments.precision
    return 1 if write_predictions(model, arguments.images, arguments.out, *asked) else 0


def _prototypes(arguments: argparse.Namespace) -> None:
    if arguments.count < 1:
        raise InputError("--count must be at least 1.")
    model = load(arguments)
    sets = {spec: open_set(model, arguments, spec) for spec in arguments.data}
    show({spec: model.prototypes(images, arguments.count) for spec, images in sets.items()})


def _diagnose(arguments: argparse.Namespace) -> None:
    model = load(arguments)
    source = open_set(model, arguments, arguments.source, arguments.concepts)
    diagnosis = model.diagnose(source, open_set(model, arguments, arguments.target))
    show({name: value for name, value in vars(diagnosis).items() if name not in ("source", "target")})


def _name(arguments: argparse.Namespace) -> None:
    names = read_pairs(arguments.names, "OLD=NEW", str.partition)
    model = load(arguments, "cpu" if names else None)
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


def _export(arguments: argparse.Namespace) -> None:
    load(arguments, "cpu").export(arguments.out)
    say_written(arguments.out)
