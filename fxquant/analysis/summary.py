"""The summary of figures that a report opens with, and that the command line prints."""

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

    def rows(self) -> list[Card]:
        f = self.figures
        cards = _task_cards(f) + _output_cards(f)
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


def _task_cards(f: Mapping[str, Any]) -> list[Card]:
    """Return the cards for boxes and masks: against labels first, and then against float."""
    cards = []
    for key, title in (("map", "mAP50-95"), ("mask_map", "Mask mAP50-95"), ("miou", "mIoU")):
        if f"float_{key}" in f:
            detail = f"{f[f'float_{key}']:.1f} in float"
            if key == "map":
                detail += f"; mAP50 {f['quantized_map50']:.1f}, and {f['float_map50']:.1f} in float"
            cards.append(Card(title, f"{f[f'quantized_{key}']:.1f}", detail))
    if "kept_boxes" in f:
        detail = f"of float's {f['float_boxes']} with a score of {f['confidence']:g} or more; {f['new_boxes']} new"
        cards.append(Card("Boxes kept", f"{f['kept_boxes']:.1f} %", detail))
    for key, title, truth in (
        ("map", "mAP50-95", "those boxes"),
        ("mask_map", "Mask mAP50-95", "their masks"),
        ("miou", "mIoU", "float's masks"),
    ):
        if f"{key}_vs_float" in f:
            cards.append(Card(f"{title} against float", f"{f[f'{key}_vs_float']:.1f}", f"with {truth} as the truth"))
    if "pixel_agreement" in f:
        cards.append(Card("Pixels that agree", f"{f['pixel_agreement']:.1f} %", "have the class that float gives them"))
    return cards


def _output_cards(f: Mapping[str, Any]) -> list[Card]:
    cards = []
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
    return cards
