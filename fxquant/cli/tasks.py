"""What a model's outputs mean, settled on one batch before the long work, and the labels that go with that."""

from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from torch import nn

from fxquant.analysis.tasks.recognition import FORMS, Choice
from fxquant.analysis.tasks.scoring import TaskScores
from fxquant.analysis.tasks.task import Names, class_names
from fxquant.cli.annotations import is_annotation_source, open_annotations
from fxquant.cli.annotations.classes import read_names
from fxquant.cli.data import Examples, image_examples
from fxquant.cli.images import InputSettings
from fxquant.cli.models import defined_in, explained
from fxquant.cli.options import ImageOptions
from fxquant.errors import ConfigError
from fxquant.utils.logger import logger


class Reading(TypedDict):
    """The arguments by which ``report`` and ``Comparison`` read outputs."""

    task: Choice
    confidence: float | None
    names: Names | None


def settle_task(
    options: ImageOptions, model: nn.Module, defaults: InputSettings, examples: Examples, batch: object, output: object
) -> tuple[Examples, Reading]:
    """Return the examples with their targets, and how to read outputs like ``output``, the model's for ``batch``."""
    names = class_names(model, read_names(options.names) if options.names else defaults.get("names"))
    file, _, function = (options.task or "").rpartition(":")
    with explained(
        "Cannot read the outputs", "Check --task. A function is called as decode(outputs, (height, width))."
    ):
        choice = defined_in(file, function, "fxquant_user_task") if file else options.task
        trial = TaskScores(model, choice, options.confidence, names)
        trial.add(batch, output, output)
    task, annotated = trial.task, bool(options.labels and is_annotation_source(options.labels))
    if task is None and (flag := "labels" if annotated else "confidence" if options.confidence else None):
        raise ConfigError(
            f"--{flag} {getattr(options, flag)} is for boxes or masks, and the model's outputs are not known to be "
            f"either. Say how to read them with --task: {', '.join(FORMS)}, or file.py:function."
        )
    if task is None:
        examples.check_labels(output, bool(options.labels))
        return examples, Reading(task=choice, confidence=None, names=names)
    if options.labels and not annotated:
        raise ConfigError(
            f"The task {task.name!r} takes as --labels a folder of YOLO's text files or of PNG masks, or COCO's JSON. "
            f"'{options.labels}' is none of these."
        )
    if options.names and task.classes not in (None, len(names)):
        raise ConfigError(f"'{options.names}' names {len(names)} classes, and the model has {task.classes}. Name all.")
    if examples.images is not None:
        files, prepare = examples.images
        labels = None
        if options.labels:
            labels = open_annotations(Path(options.labels), files, names, task.classes, trial.reads_pixels)
        if labels and not (prepare.letterbox or prepare.stretch):
            logger.warning("Images are cropped, and their labels with them. --letterbox and --stretch keep them whole.")
        examples = replace(image_examples(files, prepare, labels), indices=examples.indices)
    return examples, Reading(task=task, confidence=options.confidence, names=names)
