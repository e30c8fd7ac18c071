"""A quantized model's outputs against the float model's: as numbers, and as classes, boxes or masks."""

import torch
from torch import Tensor, nn

from fxquant.analysis.tasks.decoders import is_list_of_detections
from fxquant.analysis.tasks.pictures import Picture
from fxquant.analysis.tasks.recognition import Choice
from fxquant.analysis.tasks.scoring import TaskScores
from fxquant.analysis.tasks.task import Names
from fxquant.deploy.export.example import by_parameter, positional_parameters
from fxquant.errors import ConfigError
from fxquant.utils.batches import arguments, labels_of
from fxquant.utils.metrics import OutputErrors
from fxquant.utils.modules import unwrap
from fxquant.utils.padding import Padding, padding_of, zero_padding
from fxquant.utils.trees import float_tensors, named_outputs, named_tensors


class Comparison:
    """Sums up the errors of outputs, and scores the boxes or masks of the float ``model``'s task.

    Without a task, a first output that is a matrix counts as class scores.
    """

    def __init__(
        self, model: nn.Module, task: Choice = None, confidence: float | None = None, names: Names | None = None
    ) -> None:
        self._outputs, self._scores = OutputErrors(), TaskScores(model, task, confidence, names)
        self._model = unwrap(model)
        self._results: tuple[dict[str, object], list[str]] | None = None
        self._rows = self._predictions = self._same = self._labelled = 0
        self._right = [0, 0]  # In float, and quantized.

    def add(self, batch: object, exact: object, quantized: object) -> None:
        """Take in one batch, with its labels if it has any, and what the two models gave for it."""
        self._results = None
        self._scores.add(batch, exact, quantized)
        if self._scores.task is None or not self._scores.task.ranked:
            self._outputs.add(*zero_padding((exact, quantized), self._padding(batch)))
        elif not is_list_of_detections(exact):
            wanted, given = (list(named_outputs(each).items()) for each in (exact, quantized))
            self._outputs.uncompared[wanted[0][0]] = "its rows are sorted by score"
            self._outputs.add(dict(wanted[1:]), dict(given[1:]))
        firsts = float_tensors(exact)[:1] + float_tensors(quantized)[:1]
        self._rows += sum(len(torch.atleast_1d(each)) for each in float_tensors(exact)[:1])
        are_matrices = len(firsts) == 2 and firsts[0].dim() == 2 and firsts[0].shape == firsts[1].shape
        if self._scores.task is None and are_matrices and firsts[0].shape[1] > 1:
            self._add_classes(firsts, labels_of(batch))

    def _padding(self, batch: object) -> Padding:
        """Return the padding that the attention mask of a batch shows."""
        forward, config = self._model.forward, getattr(self._model, "config", None)
        inputs = by_parameter(positional_parameters(forward), *arguments(forward, batch))
        return padding_of(named_tensors(inputs), bool(getattr(config, "is_encoder_decoder", False)))

    def _add_classes(self, scores: list[Tensor], labels: Tensor | None) -> None:
        guesses, classes = [each.argmax(1).cpu() for each in scores], scores[0].shape[1]
        self._predictions += len(guesses[0])
        self._same += int((guesses[0] == guesses[1]).sum())
        if labels is not None and labels.shape == guesses[0].shape:
            if labels.min() < 0 or labels.max() >= classes:
                message = f"The labels must be class indices from 0 to {classes - 1}. They reach {labels.max()}."
                raise ConfigError(message)
            self._labelled += len(labels)
            for index, guess in enumerate(guesses):
                self._right[index] += int((guess == labels.cpu()).sum())

    def _task_results(self) -> tuple[dict[str, object], list[str]]:
        self._results = self._results or self._scores.results()
        return self._results

    def figures(self) -> dict[str, object]:
        """Return the figures under the keys that docs/report.md lists."""
        found: dict[str, object] = {"examples": self._scores.images or self._rows}
        if self._outputs.by_output or self._scores.task is None:
            found |= {"snr_db": self._outputs.snr, "snr_db_by_output": self._outputs.by_output}
        if self._outputs.uncompared:
            found["uncompared"] = dict(self._outputs.uncompared)
        if self._predictions:
            found["agreement"] = 100 * self._same / self._predictions
        if self._labelled:
            found["float_top1"], found["quantized_top1"] = (100 * n / self._labelled for n in self._right)
        return found | self._task_results()[0]

    def notes(self) -> list[str]:
        """Return how the outputs were read, and what else a reader of the figures must know."""
        return self._task_results()[1]

    @property
    def pictures(self) -> list[Picture]:
        return self._scores.gallery.pictures
