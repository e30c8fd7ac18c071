"""Runs a model's steps in float before they are exported: to refuse what they would get wrong, and for examples."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fxquant.deploy.export.flat_model import unquantized_copy
from fxquant.errors import ExportError, FxquantError
from fxquant.integrations.transformers.decoding import Prompt, decode, generate, level, prompts_from
from fxquant.integrations.transformers.steps import PAST, Step, Tensors, steps_of, tensors_of

SAME_DB = 70  # Beyond this, logits differ by float error alone.
_REMEDY = "fxquant.convert_deploy still exports its forward, without a cache."


class Rehearsal:
    """A float copy of ``model`` whose steps are found to compute what its ``generate`` does."""

    def __init__(self, model: PreTrainedModel, example: Mapping[str, Tensor], all_logits: bool) -> None:
        self.model = unquantized_copy(model)
        self.prompts = prompts_from(model, example, model.generation_config.decoder_start_token_id or 0)
        try:
            self._tokens, self._logits, cache = generate(self.model, self.prompts[0], 4)
            layers = _checked_layers(self.model, cache)
            self.steps = steps_of(self.model, len(layers), all_logits)
            self.empty = {
                f"{PAST}.{index}.{end}": x[:1, :, :0]
                for index, layer in enumerate(layers)
                for end, x in zip(("key", "value"), tensors_of(layer), strict=True)
            }
            found = level(self._logits, self.logits(self.prompts[0], self._tokens))
        except FxquantError:
            raise
        except Exception as error:
            raise ExportError(f"The model cannot be run step by step on the example: {error}\n{_REMEDY}") from error
        if not found > SAME_DB:
            raise ExportError(
                f"The model's generate does more than to call it with tokens, a mask and a cache: such calls give its "
                f"logits at only {found:.1f} dB. {_REMEDY}"
            )
        self.vocabulary = self._logits.shape[-1]

    def logits(self, prompt: Prompt, tokens: Tensor) -> Tensor:
        """Return the logits from which each of ``tokens`` would be chosen."""
        runs = {step.file: step.run for step in self.steps}
        return torch.stack(list(decode(runs, prompt, tokens[:, :-1].split(1, 1), self.empty)), 1)

    def takes_right_padding(self) -> bool:
        """Return whether padding may lie between a prompt and the new tokens."""
        return level(self._logits, self.logits(self.prompts[0].padded_on_the_right(), self._tokens)) > SAME_DB

    def examples(self) -> dict[str, tuple[Tensor, ...]]:
        """Return each file's inputs in a call whose dynamic sizes all differ, and are 2 or more."""
        found = {}

        def run(step: Step, given: Tensors) -> Tensors:
            found[step.file] = tuple(given[name].contiguous() for name in step.inputs())
            return step.run(given)

        runs = {step.file: functools.partial(run, step) for step in self.steps}
        list(decode(runs, self.prompts[0], [self._tokens], self.empty))
        return found


def _checked_layers(model: PreTrainedModel, cache: object) -> list[DynamicLayer]:
    """Return the layers of the decoder's own cache, or raise unless each holds a key and a value for every token."""
    name, config = type(model).__name__, model.config
    cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
    if type(cache) is not DynamicCache:
        raise ExportError(f"{name} keeps no cache of keys and values, which generation loops need. {_REMEDY}")
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise ExportError(f"{name} has a {type(layer).__name__} in its cache, which cannot be exported. {_REMEDY}")
    layers = [layer for layer in cache.layers if isinstance(layer, DynamicLayer)]
    windows = [layer.sliding_window for layer in layers if isinstance(layer, DynamicSlidingWindowLayer)]
    windows += [config.window_size] if "local" in getattr(config, "attention_layers", ()) else []  # GPT-Neo's.
    if windows and min(windows) < getattr(config, "max_position_embeddings", torch.inf):
        raise ExportError(
            f"{name} attends within a window of {min(windows)} tokens, and such a cache cannot be exported. {_REMEDY}"
        )
    return [layer for layer in layers if layer.is_initialized]  # Whisper's has as many as its encoder.
