"""One call site: its name, and the quantizers around its call.

The name holds all that is needed to make the site again, so loading a state dict restores it. It is
``<kind>@<number>``, or ``<kind>@<number>@<weight's name>@<channels>`` with dashes for dots. For a scheme with blocks
the weight's other sizes follow. The number counts the calls of that kind and weight in the order in which they were
first seen, so nothing in a name depends on the source.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.factory import build_quantizer, build_weights, configure
from fxquant.custom_quantizer.plan import FOLLOWERS, RANGE_SUFFIX, LocalPlan
from fxquant.custom_quantizer.planning.products import INPUT_NAMES, OUTPUT_NAME
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.untraced import places
from fxquant.graph.untraced.products import follow
from fxquant.kinds import LAYERS, Kind
from fxquant.nn import QuantizedAttention
from fxquant.nn.ranges import quantizers
from fxquant.observer import RangeObserver

_OUTPUT_RANGE = f"output{RANGE_SUFFIX}"


class Key(NamedTuple):
    """What a site's name says besides its number. Only sites with equal keys can stand in for each other."""

    kind: Kind
    weight: str = ""  # The name of a functional call's weight.
    shape: tuple[int, ...] = ()  # The weight's shape, with its output channels first.

    @classmethod
    def parse(cls, name: str) -> tuple["Key", int]:
        kind, number, *weight = name.split("@")
        return cls(Kind(kind), "".join(weight[:1]).replace("-", "."), tuple(map(int, weight[1:]))), int(number)

    def name(self, number: int) -> str:
        weight = (self.weight.replace(".", "-"), *self.shape) if self.weight else ()
        return "@".join(map(str, (self.kind.value, number, *weight)))


class Site(nn.Module):
    """The quantizers around one call, and the place of that call in the user's code."""

    def __init__(self, name: str, plan: LocalPlan, backend: Backend) -> None:
        super().__init__()
        self.key, self.number = Key.parse(name)
        self.plan = op = plan.ops[0]
        self.place: places.Place = ()
        self.loaded = False  # Whether the place comes from a state dict, and so perhaps from other source.
        if op.weight is not None:
            self.weights = build_weights(op, backend, op.weight_owner or "")
        # The saved state of an optimizer counts on this order of the children.
        built = {x.name: configure(build_quantizer(x.settings, x.axis, x.channels), x) for x in plan.tensors}
        output = built.pop(OUTPUT_NAME, None)
        self._modules.update(built)
        if op.kind is Kind.ATTENTION and op.activation is not None:
            self.attention = QuantizedAttention(build_quantizer(op.activation))
        if output is not None:
            self.add_module(OUTPUT_NAME, output)
        elif plan.ranges:
            self.add_module(_OUTPUT_RANGE, RangeObserver())
        if backend.table and op.kind in LAYERS and op.activation is not None:
            self._modules.update({name: RangeObserver() for name in FOLLOWERS})

    @property
    def label(self) -> str:
        """The name that the plan shows, and by which a config selects the call."""
        return self.plan.name

    @property
    def calibrated(self) -> bool:
        return all(each.calibrated for each in quantizers(self).values())

    def input(self, index: int) -> FakeQuantize | None:
        quantizer = self._modules.get(INPUT_NAMES[index]) if index < len(INPUT_NAMES) else None
        return quantizer if isinstance(quantizer, FakeQuantize) else None

    def finish(self, result: Tensor) -> Tensor:
        """Pass the call's result through its quantizer or range observer, if it has one."""
        last = self._modules.get(OUTPUT_NAME) or self._modules.get(_OUTPUT_RANGE)
        return result if last is None else last(result)

    def followed(self, result: Tensor) -> Tensor:
        """Return the finished ``result``, and observe the BN and the activation that the caller applies to it."""
        found = [(kinds, observer) for name, kinds in FOLLOWERS.items() if (observer := self._modules.get(name))]
        return follow(result, found)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # A state may come from before there were followers, or from traced code. They then start without a range.
        switches = [x for key, x in state_dict.items() if key.startswith(prefix) and key.endswith("observer_enabled")]
        for name in FOLLOWERS.keys() & self._modules.keys() if switches else ():
            if f"{prefix}{name}.count" not in state_dict:
                empty = {key: torch.zeros_like(x) for key, x in self.get_submodule(name).state_dict().items()}
                empty["observer_enabled"] = switches[0].clone()
                state_dict.update({f"{prefix}{name}.{key}": x for key, x in empty.items()})
        super()._load_from_state_dict(state_dict, prefix, *args)

    def get_extra_state(self) -> Tensor:
        """Return the place, on the GPU if the rest of the state is there."""
        return places.to_tensor(self.place).to(next((x.device for x in self.buffers() if x.is_cuda), "cpu"))

    def set_extra_state(self, state: Tensor) -> None:
        if (place := places.from_tensor(state)) != self.place:
            self.place, self.loaded = place, True
