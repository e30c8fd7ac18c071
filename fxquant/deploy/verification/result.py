"""What verification found, and the line that says it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fxquant.utils.metrics import describe_levels


@dataclass(frozen=True)
class Verification:
    """What agreed with the simulation, how far the file is from float, and what could not be checked.

    The figures are signal to noise in dB. ``snr_db`` has each output's against ``reference``, on the example, and
    ``held_out_snr_db`` what ``quantize`` measured. ``table_cost`` is what TensorRT's table route loses. ``sizes`` are
    the other sizes at which the file was run. ``notes`` is not empty if it could not be run at all.
    """

    weights: int
    tensors: int
    table_cost: float | None = None
    table_float_layers: Sequence[str] = ()
    notes: tuple[str, ...] = ()
    snr_db: Mapping[str, float] = field(default_factory=dict)
    reference: str = ""
    held_out_snr_db: Mapping[str, float] = field(default_factory=dict)
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    unchecked: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = f"Verified: {self.weights} weights and biases, and {self.tensors} tensors, match the simulation"
        sizes = "; ".join(f"{label} = {', '.join(map(str, lengths))}" for label, lengths in self.sizes.items())
        text += f", also at {sizes}." if sizes else "."
        if self.snr_db:
            text += f" The file's signal to noise against {self.reference}: {describe_levels(self.snr_db)}."
        if self.held_out_snr_db:
            text += (
                f" quantize measured {describe_levels(self.held_out_snr_db)} against the float model, on held-out data."
            )
        if self.table_cost is not None:
            text += f" The table route costs {self.table_cost:.1f} dB on the example input"
            text += f", and leaves {len(self.table_float_layers)} layers in float." if self.table_float_layers else "."
        return text + (f" Not checked: {'; '.join(self.unchecked)}." if self.unchecked else "")
