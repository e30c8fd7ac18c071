"""Recognizes an activation quantizer by the layers beside it, so that its saved range finds it under another name.

A graph names a quantizer after a node, such as "getitem_2", and holds it in the module that was traced. An edit or a
new version of a library can renumber the nodes, or move a layer into another graph, into untraced code or out of it.
The quantizer's *roles* stay, such as being the input of the layer "fc". A layer with several calls gives no roles.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from fxquant.custom_quantizer.plan import FOLLOWERS
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.sync.install import live_regions
from fxquant.graph.untraced import places
from fxquant.nn import QuantizedLayer
from fxquant.observer import RangeObserver
from fxquant.observer.base import FORMAT_1_BUFFERS
from fxquant.utils.modules import join


class Role(NamedTuple):
    """The position of a quantizer beside one layer."""

    side: str  # "input", or "output" with what is fused before it, as in "output + bn + relu".
    layer: str
    codes: str  # Such as "-128..127". It is empty for a range observer.


Roles = Mapping[str, list[Role]]  # By the name of each quantizer or range observer.
_Calls = dict[nn.Module, list[tuple[Mapping[str, nn.Module], fx.Node]]]  # Each with the modules of its graph.


def roles_of(model: nn.Module) -> Roles:
    """Return the roles of the quantizers that ``model`` has now."""
    found: dict[str, list[Role]] = defaultdict(list)
    calls = _graph_calls(model)
    names = {module: path for path, module in model.named_modules()}
    for layer in names:
        for side, module in _quantizers_beside(layer, calls) if isinstance(layer, QuantizedLayer) else ():
            found[names[module]].append(Role(side, names[layer], _codes(module)))
    return dict(found)


def _codes(module: nn.Module) -> str:
    """Return a quantizer's codes. One with scales for tokens has those that it had before its state chose these."""
    if not isinstance(module, FakeQuantize):
        return ""
    scheme = module.scheme.updated({"dynamic": False})
    return f"{scheme.quant_min}..{scheme.quant_max}"


def _graph_calls(model: nn.Module) -> _Calls:
    calls: _Calls = defaultdict(list)
    for _, live in live_regions(model):
        modules = dict(live.root.named_modules()) | live.modules
        for node in live.program.graph.find_nodes(op="call_module"):
            if isinstance(layer := modules.get(node.target), QuantizedLayer):
                calls[layer].append((modules, node))
    return dict(calls)


def _quantizers_beside(layer: QuantizedLayer, calls: _Calls) -> Iterator[tuple[str, nn.Module]]:
    """Yield the quantizers and range observers before and after the one call of a layer."""
    sites = list(layer.sites.children()) if layer.sites is not None and layer not in calls else []
    sites = [site for site in sites if site.calibrated] or sites
    if len(sites) == 1:
        beside = ((name, x) for name, x in sites[0].named_children() if name not in FOLLOWERS)
        yield from (("input" if name.startswith("input") else "output", x) for name, x in beside)
    elif len(calls.get(layer, ())) == 1:
        modules, node = calls[layer][0]
        if isinstance(source := node.kwargs.get("source"), fx.Node) and source.target in modules:
            yield "input", modules[str(source.target)]
        has_constants = any(node.kwargs.get(name) is not None for name in ("scale", "shift"))
        fused = ["bn"] * (layer.bn is not None) + ["constants"] * has_constants + [layer.fused_activation]
        for module in dict.fromkeys(modules.get(str(each.target)) for each in node.users):
            if isinstance(module, FakeQuantize | RangeObserver):
                yield " + ".join(["output", *filter(None, fused)]), module


def follow_roles(state: Mapping[str, Tensor], saved: Roles, model: nn.Module, exactly: bool) -> dict[str, Tensor]:
    """Return ``state``, whose quantizers had the ``saved`` roles, with the names that those roles have in ``model``.

    One quantizer may take over from several. With ``exactly``, all of those must have had the same state; without, it
    takes that of a layer's input. A quantizer that gets no state is left out.
    """

    @functools.cache
    def state_of(name: str) -> dict[str, Tensor]:
        return {key.removeprefix(f"{name}."): value for key, value in state.items() if key.startswith(f"{name}.")}

    names_by_role = {role: name for name, roles in saved.items() for role in roles}
    made = _make_sites(model, state, names_by_role)
    now, moves = roles_of(model), dict[str, str | None]()
    for name, roles in now.items():
        sources = [names_by_role[role] for role in sorted(roles) if role in names_by_role]
        if name in sources:
            continue
        usable = [each for each in sources if _can_move(state_of(each), model.get_submodule(name))]
        if usable and not (exactly and any(_differ(state_of(each), state_of(usable[0])) for each in sources)):
            moves[name] = usable[0]
        elif name in saved or not exactly:  # The name was another tensor's.
            moves[name] = None
    served = {role for name, roles in now.items() if moves.get(name, name) for role in roles}
    moved = {name for name, roles in saved.items() if name not in now and not served.isdisjoint(roles)}
    # A site that has given up its input has no call any more.
    stale = {name.rpartition(".")[0] if "@" in name else name for name in moved} | moves.keys()
    prefixes = tuple(f"{name}." for name in stale)
    result = {key: value for key, value in state.items() if not key.startswith(prefixes)}
    result |= {join(name, key): value for name, old in moves.items() if old for key, value in state_of(old).items()}
    return result | {f"{name}._extra_state": places.to_tensor(()) for name in made}


def _make_sites(model: nn.Module, state: Mapping[str, Tensor], names_by_role: Mapping[Role, str]) -> list[str]:
    """Give a site to each layer that has left a graph, and return their names. It will serve the layer's one call."""
    traced = {role.layer for role, name in names_by_role.items() if role.side == "input" and "@" not in name}
    traced -= {key.partition(".sites.")[0] for key in state if ".sites." in key}
    calls, made = _graph_calls(model), []
    for path, layer in list(model.named_modules()):
        if path in traced and isinstance(layer, QuantizedLayer) and layer.sites is not None and layer not in calls:
            layer.sites.site(name := layer.sites.key.name(0))
            made.append(join(path, "sites", name))
    return made


def _can_move(state: Mapping[str, Tensor], target: nn.Module) -> bool:
    """Return whether a state's smoothing scales or equalization factors, if any, would still cancel in ``target``."""
    names = {FORMAT_1_BUFFERS.get(name, name) for name in state}
    if "input_factor" in names or "smoothing_scale" not in names:
        return "input_factor" not in names
    return getattr(target, "rescaling", None) == ("output" if "inverse_smoothing_scale" in names else "weights")


def _differ(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() != second.keys() or not all(torch.equal(first[key], second[key]) for key in first)
