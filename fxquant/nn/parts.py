"""Parts of a prepared model. The quantizers of a traced part's activations belong to a module further out."""

from typing import Any

from torch import nn

from fxquant.utils.modules import unwrap


def outer_links(model: nn.Module) -> list[Any]:
    """Return the links that lead from modules in ``model`` to a traced module outside it."""
    for module in list(model.modules()):
        if (live := vars(module).get("_live")) is not None and live.root is module:
            live.refresh()  # A part that was copied into the model still leads to where it came from.
    inside = set(model.modules())
    links = (vars(module).get("_link") for module in model.modules())
    return [link for link in links if link is not None and link.live.root not in inside]


class Standalone(nn.Module):
    """Is called as ``part`` is, and has all the quantizers that the part reads among its submodules."""

    def __init__(self, part: nn.Module, roots: list[nn.Module]) -> None:
        super().__init__()
        self._modules.update({f"whole_{index}" if index else "whole": root for index, root in enumerate(roots)})
        self._modules["part"] = part

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.part(*args, **kwargs)

    @property
    def forward(self) -> Any:  # type: ignore[override]
        return self.part.forward

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self._modules:
            return super().__getattr__(name)
        return getattr(self.part, name)


def standalone(model: nn.Module) -> nn.Module:
    """Return ``model`` without parallel or compiling wrappers, and as a ``Standalone`` if it needs to be one."""
    model = unwrap(model)
    roots = list(dict.fromkeys(link.live.root for link in outer_links(model)))
    return Standalone(model, roots) if roots else model
