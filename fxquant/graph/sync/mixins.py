"""The mixins that make the user's modules run a region's graph, or their part of it."""

import functools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx, nn

from fxquant.graph import cpython
from fxquant.graph.program import Program, copy_graph, lowered
from fxquant.graph.region import Region
from fxquant.graph.sync.live_region import LiveRegion, is_called_by_variant
from fxquant.nn.layer import QuantizedLayer
from fxquant.utils.exporters import is_newly_exported
from fxquant.utils.modules import is_inserted, user_class


class Part(nn.Module):
    """Mixed into a module whose code is inside a region's graph. Called by itself, it runs that part of the graph."""

    def forward(self, *args: object, **kwargs: object) -> object:
        return Part.run_method(self, "forward", *args, **kwargs)

    def run_method(self, method: str, /, *args: object, **kwargs: object) -> object:
        link = self.__dict__.get("_link")
        if link is None or not link.serves(self):
            return getattr(super(), method)(*args, **kwargs)
        return link.call(self, method, args, kwargs)


class TracedForward(Part):
    """Mixed into the module whose forward a region's graph stands for."""

    def forward(self, *args: object, **kwargs: object) -> object:
        live = self.__dict__.get("_live")
        if live is None or is_called_by_variant(self):
            return Part.forward(self, *args, **kwargs)
        return live.run(self, args, kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        _refresh(self)  # An optimizer must get the scales of a new head.
        return super().named_parameters(*args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Yield each folded BN straight after its layer, since saved states of optimizers count on that order."""
        found = list(super().named_modules(*args, **kwargs))
        position = {module: index for index, (_, module) in enumerate(found)}
        if len(position) == len(found):
            layers = (each for each in position if isinstance(each, QuantizedLayer) and each.bn in position)
            moved = {layer.bn: position[layer] + 0.5 for layer in layers}
            found.sort(key=lambda item: moved.get(item[1]) or position[item[1]])
        return iter(found)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        _refresh(self)
        return super().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, object], prefix: str, *args: object) -> None:
        _refresh(self)
        rename_norm_keys(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


def rename_norm_keys(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Move the BNs that are folded in the graph of ``module`` to their own paths. Format 1 has them in their layers."""
    live = vars(module).get("_live")
    for layer, norm in live.norms.items() if live else ():
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            if (key := f"{prefix}{layer}.bn.{name}") in state_dict:
                state_dict[f"{prefix}{norm}.{name}"] = state_dict.pop(key)


def _refresh(module: nn.Module) -> None:
    if (live := vars(module).get("_live")) is not None and live.root is module and not torch.compiler.is_compiling():
        live.refresh()


class TracedModule(TracedForward, fx.GraphModule):
    """Mixed into a model that is traced as a whole, which makes it a GraphModule too.

    ``graph`` and ``code`` show every step. The forward pass runs some of them together.
    """

    __deepcopy__ = __copy__ = None  # type: ignore[assignment]
    _replicate_for_data_parallel = nn.Module._replicate_for_data_parallel

    def __new__(cls, *args: object, **kwargs: object) -> "TracedModule":
        return object.__new__(cls)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in user_class(self).__getstate__(self).items() if name != "_graph"}

    @functools.cached_property
    def _graph(self) -> fx.Graph:  # type: ignore[override]
        graph = copy_graph(vars(self)["_live"].program.graph)  # Copies of the model share their program.
        graph.owning_module = self
        return graph

    @property
    def graph(self) -> fx.Graph:
        if torch.onnx.is_in_onnx_export() and _is_asked_by_torchscript_exporter():
            raise AttributeError("graph")  # It would read the graph as TorchScript's.
        # torch.export interprets the graph of a GraphModule and never calls it, which would leave no Q/DQ nodes.
        return _calling_graph(self) if torch.compiler.is_exporting() and is_newly_exported() else self._graph

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        vars(fx.GraphModule)["graph"].fset(self, graph)

    @property
    def _code(self) -> str:
        return self.graph.python_code("self").src

    def recompile(self) -> fx.graph.PythonCode:
        """Make the edits to ``graph`` take effect."""
        live: LiveRegion = vars(self)["_live"]
        if str(self.graph) != str(live.program.graph):
            live.why_not_retraceable = "the model's graph has been edited"
            live.program = Program(graph := copy_graph(self.graph), lowered(Region("", self, graph)))
            live.reset_guards(live.guards.reads)
        return self.graph.python_code("self")


def _is_asked_by_torchscript_exporter() -> bool:
    modules = (each.f_globals.get("__name__", "") for each in cpython.stack())
    caller = next(name for name in modules if name != __name__)
    return caller.startswith("torch.onnx.") and caller.endswith(".utils")


def _calling_graph(module: nn.Module) -> fx.Graph:
    """Return a graph that only calls ``module``, with its hooks."""

    def call(args: Iterable[object]) -> object:
        # The exporter has put the keyword arguments behind the others. Their names are left in its frame.
        frames = (each.f_locals for each in cpython.stack() if each.f_globals.get("__name__") == "torch.export._trace")
        names = next((list(each["kwargs"]) for each in frames if "kwargs" in each), [])
        values = list(args)
        count = len(values) - len(names)
        return module(*values[:count], **dict(zip(names, values[count:], strict=True)))

    graph = fx.Graph()
    graph.output(graph.call_function(call, (graph.placeholder("*args"),)))
    return graph


class TracedSequential(TracedModule):
    """Keeps the quantizers of a Sequential model, which are its children too, out of its items."""

    def __len__(self) -> int:
        return len(list(TracedSequential.__iter__(self)))

    def __iter__(self) -> Iterator[nn.Module]:
        return (each for each in self._modules.values() if each is not None and not is_inserted(each))

    def __getitem__(self, index: int | slice) -> nn.Module:
        if isinstance(index, slice):
            own = [(name, each) for name, each in self._modules.items() if not is_inserted(each)]
            return nn.Sequential(OrderedDict(own[index]))  # type: ignore[arg-type]
        return list(self)[index]

    def _edit(self, method: str, *args: object, **kwargs: object) -> object:
        inserted = {name: self._modules.pop(name) for name, each in list(self._modules.items()) if is_inserted(each)}
        try:
            return getattr(super(), method)(*args, **kwargs)
        finally:
            self._modules.update(inserted)

    __setitem__ = functools.partialmethod(_edit, "__setitem__")
    __delitem__ = functools.partialmethod(_edit, "__delitem__")
    insert = functools.partialmethod(_edit, "insert")
