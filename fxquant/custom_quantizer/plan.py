"""What will be quantized and how, as plain data. The planner writes it and the inserter applies it."""

from dataclasses import dataclass, field

from fxquant.config import QuantizerSettings
from fxquant.kinds import Kind
from fxquant.observer.masks import Masks
from fxquant.utils.tables import Tabular


@dataclass(frozen=True)
class Tap:
    """One call of a quantizer: on the result of ``node``, for ``readers``. Nodes go by their names."""

    node: str
    readers: tuple[str, ...]
    on_grid: bool = False  # The tensor only rearranges one that this quantizer has rounded.
    volatile: bool = False  # The tensor is overwritten later.


@dataclass(frozen=True)
class TensorPlan:
    """An activation quantizer, and the tensors that share it."""

    name: str
    settings: QuantizerSettings
    taps: tuple[Tap, ...]
    axis: int | None = None
    channels: int = 1
    ceiling: float | None = None
    rescaling: str | None = None
    non_negative: bool = False
    dropped: bool = False  # A tap is behind dropout, which in training takes it off the grid.
    saturation: tuple[float, float] | None = None
    masks: Masks = Masks.ABSENT


@dataclass(frozen=True)
class OpPlan:
    """A layer or matrix product: how it is quantized, or the ``reason`` that it is not."""

    name: str
    kind: Kind | None
    node: str | None = None
    weight: QuantizerSettings | None = None
    activation: QuantizerSettings | None = None
    axis: int | None = None
    channels: int = 1
    reason: str | None = None
    note: str = ""
    weight_owner: str | None = None  # The module whose weight the operation uses.


@dataclass(frozen=True)
class RegionPlan:
    """The plan of one traced forward. ``ranges`` are the nodes that get a range for the calibration table only."""

    path: str
    ops: tuple[OpPlan, ...]
    tensors: tuple[TensorPlan, ...]
    ranges: tuple[str, ...] = ()
    masked: tuple[str, ...] = ()  # Those of ``ranges`` that hold a mask, so that the table must leave them out.


@dataclass(frozen=True)
class Untraced:
    """A forward that stays Python, with the layers that it keeps from being fused."""

    name: str
    reason: str
    location: str = ""
    unfolded: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan(Tabular):
    """``ops`` lists every layer and product; ``print`` shows them as a table."""

    backend: str
    ops: tuple[OpPlan, ...] = ()
    tensors: tuple[TensorPlan, ...] = field(default=(), repr=False)
    untraced: tuple[Untraced, ...] = ()

    @property
    def float_ops(self) -> tuple[OpPlan, ...]:
        return tuple(op for op in self.ops if op.reason)

    def heading(self) -> str:
        return f"{self.backend}: {len(self.ops) - len(self.float_ops)} of {len(self.ops)} operations quantized"

    def rows(self) -> list[tuple[str, str, str, str, str]]:
        rows = [("layer", "kind", "weight", "input", "")]
        for op in self.ops:
            weight, activation = (str(each.scheme) if each else "" for each in (op.weight, op.activation))
            remark = f"float: {op.reason}" if op.reason else op.note
            rows.append((op.name, op.kind.value if op.kind else "", weight, activation, remark))
        return rows

    def remarks(self) -> list[str]:
        lines = []
        if masked := [each.name for each in self.tensors if each.masks is Masks.KEPT]:
            names = ", ".join(name.removesuffix("_post_act_fake_quantizer") for name in masked)
            lines += ["", f"Left in float, since rounding would undo a mask: {names}"]
        if self.untraced:
            lines += ["", "Kept as Python. Layers and products in these are quantized; adds and pools stay in float:"]
        for each in self.untraced:
            place = f" ({each.location})" if each.location else ""
            unfolded = f"; not folded: {', '.join(each.unfolded)}" if each.unfolded else ""
            lines.append(f"  {each.name or 'the model'}{place}: {each.reason}{unfolded}")
        return lines
