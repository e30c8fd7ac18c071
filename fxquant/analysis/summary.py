"""The figures that a report opens with, as cards for its page and as a table for a terminal."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fxquant.utils.tables import Tabular

_MOST_OUTPUTS = 4  # So many of the worst outputs get a card.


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

    def cards(self) -> list[Card]:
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

    def rows(self) -> list[Card]:
        return self.cards()

    def remarks(self) -> tuple[str, ...]:
        return self.notes
