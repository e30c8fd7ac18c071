"""The task's figures for a model: it is chosen on the first batch, and then each batch is decoded and scored."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from fxquant.analysis.tasks import decoders
from fxquant.analysis.tasks.box_scores import BoxScores
from fxquant.analysis.tasks.pictures import Gallery
from fxquant.analysis.tasks.pixel_scores import PixelScores
from fxquant.analysis.tasks.recognition import Choice, check_choice, choose_task, hint
from fxquant.analysis.tasks.scenes import Scene, scenes_of
from fxquant.analysis.tasks.task import Names, Result, Task, class_names
from fxquant.errors import ConfigError
from fxquant.utils.modules import unwrap
from fxquant.utils.trees import map_tensors, tensors_in, to_device

_HOPELESS = 5  # Per cent. A trained model that scores less is rather measured wrongly than that bad.


class TaskScores:
    """Scores boxes or masks, if the float ``model`` has a task. Otherwise it has no figures, and perhaps a note."""

    def __init__(self, model: nn.Module, choice: Choice, confidence: float | None, names: Names | None) -> None:
        check_choice(choice)
        if confidence is not None and not decoders.LEAST_SCORE <= confidence <= 1:
            raise ConfigError(f"The confidence must be a score from {decoders.LEAST_SCORE} to 1, not {confidence}.")
        self._model, self._choice, self._confidence = unwrap(model), choice, confidence
        self.task: Task | None = None
        self.gallery, self.images = Gallery(class_names(self._model, names)), 0
        self._scores: BoxScores | PixelScores | None = None
        self._started, self._targets = False, False
        self._notes: dict[str, None] = {}  # In order, and each once.

    @torch.no_grad()
    def add(self, batch: object, exact: object, quantized: object) -> None:
        if self._choice == "none" or (self._started and self.task is None):
            return
        scenes = scenes_of(self._model, batch, self.images)
        self._targets |= any("boxes" in scene.target or "pixel_labels" in scene.target for scene in scenes)
        if not self._started:
            self._start(exact, scenes)
        if (task := self.task) is None:
            return
        self.images += len(scenes)
        quantized = _shaped_like(exact, quantized)
        before = _results(task, exact, scenes)
        after = _results(self._task_for(task, exact, quantized), quantized, scenes)
        for scene, first, second in zip(scenes, before, after, strict=True):
            self._scores = self._scores or (PixelScores if isinstance(first, Tensor) else BoxScores)(task, self.gallery)
            self._scores.add(scene, first, second)  # type: ignore[arg-type]

    @property
    def reads_pixels(self) -> bool:
        return isinstance(self._scores, PixelScores)

    def _start(self, exact: object, scenes: Sequence[Scene]) -> None:
        self._started, self.task = True, choose_task(self._choice, self._model, exact, scenes)
        if self.task is None and (note := hint(self._model, exact, scenes)):
            self._notes[note] = None
        if self.task is not None and self._confidence is not None:
            self.task = replace(self.task, confidence=self._confidence)

    def _task_for(self, task: Task, exact: object, outputs: object) -> Task:
        """Return how to read the second model's ``outputs``. Its file may have had NMS appended."""
        y = decoders.main_output(outputs)
        if task.decode not in (decoders.yolo, decoders.end_to_end) or y.shape == decoders.main_output(exact).shape:
            return task
        if not decoders.has_rows_of_boxes(y):
            raise ConfigError(
                f"The float model gives {decoders.shapes_of(exact)} and the quantized one "
                f"{decoders.shapes_of(outputs)}. Check that they belong together, or give a function that decodes both."
            )
        self._notes["The file has NMS of its own. Boxes below its threshold are gone, which lowers its mAP."] = None
        return Task("end-to-end", decoders.end_to_end)

    def results(self) -> tuple[dict[str, object], list[str]]:
        """Return the figures, and the notes that a reader needs with them."""
        notes, figures = list(self._notes), self._scores.figures() if self._scores else {}
        if self._targets and "labelled_examples" not in figures:
            notes.append("The labels were not used, as the outputs were not read as that kind of boxes or masks.")
        if self.task is None:
            return {}, notes
        how = "which was recognized" if self.task.recognized else "as was asked"
        notes.insert(0, f"The outputs were read as {self.task.name!r}, {how}.")
        if figures.get("float_boxes") == 0:
            notes.append(
                f"The float model finds no box with a score of {self.task.confidence:g} or more, so there is none to "
                "keep. Check the weights and the preprocessing, or lower the confidence."
            )
        if (labelled := figures.get("labelled_examples", self.images)) != self.images:
            notes.append(f"The figures against labels are for the {labelled} of {self.images} images that have them.")
        if (score := figures.get("float_map50", figures.get("float_miou"))) is not None and score < _HOPELESS:  # type: ignore[operator]
            notes.append(
                "Even the float model hardly fits the labels. Check the preprocessing, and that the labels number "
                "the classes as the model does."
            )
        names = [picture.name for picture in self.gallery.pictures]
        return {"task": self.task.name, **figures, "most_changed": names}, notes


def _shaped_like(exact: object, outputs: object) -> object:
    """Return a file's flat list of outputs in the containers of the float model's, if it fills them."""
    if not isinstance(outputs, list) or not all(isinstance(each, Tensor) for each in outputs):
        return outputs
    if len(outputs) != len(list(tensors_in(exact, ""))):
        return outputs
    remaining = iter(outputs)
    return map_tensors(lambda like: next(remaining).to(like.device), exact)


def _results(task: Task, outputs: object, scenes: Sequence[Scene]) -> Iterator[Result]:
    """Yield the task's result for each scene, one at a time, since masks are large."""
    remedy = "It must give one result for each image: a dict of boxes, scores and labels, or a map of classes."
    decoded = task.decode(outputs, scenes[0].size)
    if not hasattr(decoded, "__iter__") or isinstance(decoded, Mapping):
        raise ConfigError(f"The task {task.name!r} gave {type(decoded).__name__}. {remedy}")
    for scene, result in itertools.zip_longest(scenes, decoded):
        result = result if isinstance(result, Mapping) else to_device(result, None)
        if scene is None or not isinstance(result, Mapping | Tensor):
            what = "more results" if scene is None else "fewer results" if result is None else type(result).__name__
            raise ConfigError(f"For a batch of {len(scenes)} images, the task {task.name!r} gave {what}. {remedy}")
        yield result
