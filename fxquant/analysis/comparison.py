"""A quantized model's outputs against the float model's, and the summary of such figures that a report opens with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fxquant.errors import ConfigError
from fxquant.utils.metrics import OutputErrors
from fxquant.utils.tables import Tabular
from fxquant.utils.trees import float_tensors

_MOST_OUTPUTS = 4  # So many of the worst outputs get a card.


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
                    message = f"The labels must be class indices from 0 to {classes - 1}. They reach {labels.max()}."
                    raise ConfigError(message)
                self.labelled += len(labels)
                for index, guess in enumerate(guesses):
                    self.right[index] += int((guess == labels.cpu()).sum())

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


class Card(NamedTuple):
    title: str
    value: str
    detail: str


@dataclass(frozen=True)
class Summary(Tabular):
    """``figures`` has plain values under the keys that docs/report.md lists. Those not measured are absent."""

    title: str
    figures: Mapping[str, Any]
    notes: tuple[str, ...] = ()
    path: Path | None = None

    def rows(self) -> list[Card]:
        f, cards = self.figures, []
        if "float_top1" in f:
            detail = f"{f['float_top1']:.1f} % in float; {f['agreement']:.1f} % agree; {f['snr_db']:.1f} dB"
            cards.append(Card("Top-1 accuracy", f"{f['quantized_top1']:.1f} %", detail))
        elif "agreement" in f:
            detail = f"signal to noise {f['snr_db']:.1f} dB"
            cards.append(Card("Agreement with float", f"{f['agreement']:.1f} %", detail))
        elif "snr_db" in f:
            cards.append(Card("Signal to noise", f"{f['snr_db']:.1f} dB", "of the worst output, against float"))
        if len(levels := f.get("snr_db_by_output", {})) > 1:
            worst = sorted(levels, key=levels.__getitem__)[:_MOST_OUTPUTS]
            cards += [Card(f"Output {name}", f"{levels[name]:.1f} dB", "against float") for name in worst]
        cards += [Card(f"Output {name}", "Not compared", why) for name, why in f.get("uncompared", {}).items()]
        kind = "weights" if "float_weights_mib" in f else "file"
        sizes = [f"{f[f'{side}_{kind}_mib']:.3g} MiB" for side in ("quantized", "float")]
        cards.append(Card(f"Size of the {kind}", sizes[0], f"{sizes[1]} in float"))
        if "quantized_ms" in f:
            detail = f"{f['float_ms']:.3g} ms in float; {f['runtime']}, batch {f['batch']}"
            title = "Latency" if f.get("on_target", True) else "Latency, off target"
            cards.append(Card(title, f"{f['quantized_ms']:.3g} ms", detail))
        if "quantized_work" in f:
            cards.append(Card("Quantized work", f"{f['quantized_work']:.1f} %", "of all multiply-adds"))
        if "verified" in f:
            details = {True: "layer by layer, against the simulation", False: "see the note below"}
            value = {True: "Verified", False: "Not verified", None: "None"}[f["verified"]]
            cards.append(Card("Export", value, details.get(f["verified"], "pass exported= to check one")))
        return cards

    def heading(self) -> str:
        return self.title + (f", on {self.figures['examples']} examples" if "examples" in self.figures else "")

    def remarks(self) -> tuple[str, ...]:
        return self.notes
