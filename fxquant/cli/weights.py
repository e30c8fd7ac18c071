"""Weights from a checkpoint as training scripts save it. No code in the file is run."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from fxquant.errors import CheckpointError
from fxquant.utils.logger import logger

_PREFIXES = ("model.", "_orig_mod.", "module.", "_orig_mod.")  # Of Lightning, torch.compile and DDP.
_USUAL = ("state_dict", "model", "model_state_dict")


def load_weights(model: nn.Module, path: Path) -> None:
    if not path.is_file():
        raise CheckpointError(f"There is no file '{path}'. Check --weights.")
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # Training scripts keep their arguments.
            if path.suffix.lower() == ".safetensors":
                content = safetensors.torch.load_file(path)
            else:
                content = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # Unpickling can raise anything.
        raise CheckpointError(
            f"'{path}' is damaged, or holds Python objects that loading would have to run ({type(error).__name__}). "
            "Save the weights alone, with torch.save(model.state_dict(), path)."
        ) from error
    own = model.state_dict()
    states = {key: _unwrapped(state, own) for key, state in _state_dicts(content)}
    if not states:
        raise CheckpointError(f"'{path}' holds no state dict. Save one with torch.save(model.state_dict(), path).")
    matches = {key: len(state.keys() & own.keys()) for key, state in states.items()}
    best = [key for key in states if matches[key] == max(matches.values())]
    chosen = [key for key in best if key in _USUAL] or best
    if len(chosen) > 1:
        raise CheckpointError(
            f"'{path}' holds several state dicts: {', '.join(chosen)}. Save the one to use by itself."
        )
    state = states[chosen[0]]
    if len(best) > 1:
        logger.info("Of the state dicts %s in '%s', %r is used.", ", ".join(best), path, chosen[0])
    if any("fake_quant" in name for name in state):
        raise CheckpointError(f"'{path}' is of a quantized model. Give float weights, or open it with fxquant.load.")
    faults = [
        f"{n} has the shape {list(state[n].shape)}, not {list(own[n].shape)}"
        for n in own
        if n in state and state[n].shape != own[n].shape
    ]
    if not faults:
        outcome = model.load_state_dict(state, strict=False)
        faults = [f"it lacks {name}" for name in outcome.missing_keys]
        faults += [f"the model lacks {name}" for name in outcome.unexpected_keys]
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise CheckpointError(
            f"'{path}' does not fit the model: {'; '.join(faults[:3])}{more}. Check its name and --classes."
        )


def _state_dicts(content: object) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for key, value in [("", content), *content.items()] if isinstance(content, Mapping) else ():
        if isinstance(value, Mapping) and value and all(isinstance(each, Tensor) for each in value.values()):
            yield str(key), {str(name): tensor for name, tensor in value.items()}


def _unwrapped(state: dict[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    for prefix in _PREFIXES:
        if state.keys().isdisjoint(own):
            consume_prefix_in_state_dict_if_present(state, prefix)
    return state
