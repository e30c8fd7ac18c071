"""A quantized model's outputs against the float model's, over many batches."""

from dataclasses import dataclass, field

from torch import Tensor

from fxquant.errors import ConfigError
from fxquant.utils.metrics import OutputErrors
from fxquant.utils.trees import float_tensors


@dataclass
class Comparison:
    """Sums up the errors of outputs. If the first output is a matrix, it also counts as class scores."""

    outputs: OutputErrors = field(default_factory=OutputErrors)
    predictions: int = 0
    same: int = 0
    labelled: int = 0
    right: list[int] = field(default_factory=lambda: [0, 0])  # In float, and quantized.

    def add(self, exact: object, quantized: object, labels: Tensor | None = None) -> None:
        pairs = list(zip(float_tensors(exact), float_tensors(quantized), strict=False))
        self.outputs.add(exact, quantized)
        if pairs and pairs[0][0].dim() == 2 and pairs[0][0].shape == pairs[0][1].shape and pairs[0][0].shape[1] > 1:
            guesses, classes = [each.argmax(1).cpu() for each in pairs[0]], pairs[0][0].shape[1]
            self.predictions += len(guesses[0])
            self.same += int((guesses[0] == guesses[1]).sum())
            if labels is not None and labels.shape == guesses[0].shape:
                if labels.min() < 0 or labels.max() >= classes:
                    raise ConfigError(
                        f"The labels must be class indices from 0 to {classes - 1}. They reach {labels.max()}."
                    )
                self.labelled += len(labels)
                self.right = [
                    n + int((each == labels.cpu()).sum()) for n, each in zip(self.right, guesses, strict=True)
                ]

    def figures(self) -> dict[str, object]:
        """Return the signal to noise in dB, of the worst output and of each, and the shares in per cent."""
        found: dict[str, object] = {"snr_db": self.outputs.snr, "snr_db_by_output": self.outputs.by_output}
        if self.outputs.uncompared:
            found["uncompared"] = dict(self.outputs.uncompared)
        if self.predictions:
            found["agreement"] = 100 * self.same / self.predictions
        if self.labelled:
            found["float_top1"], found["quantized_top1"] = (100 * n / self.labelled for n in self.right)
        return found
