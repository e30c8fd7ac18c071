"""Completes an encoder-decoder's calibration batches with what its decoder reads."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fxquant.errors import ConfigError
from fxquant.utils.modules import device_of, evaluating
from fxquant.utils.trees import to_device


@torch.no_grad()
def with_decoder_inputs(
    model: PreTrainedModel, batches: Iterable[Mapping[str, Tensor]], max_new_tokens: int = 32, **options: object
) -> list[dict[str, Tensor]]:
    """Return the batches with ``decoder_input_ids``: the tokens that the float ``model`` generates for each.

    ``options`` go to ``generate``. A batch that has such tokens or ``labels`` stays as it is, and so do all batches
    of a model that is no encoder-decoder.
    """
    completed = []
    for batch in batches:
        if not isinstance(batch, Mapping):
            raise ConfigError(f"A batch must be a dict, as a tokenizer or a processor gives it, not {batch!r:.60}.")
        completed.append(dict(batch))
        if model.config.is_encoder_decoder and not {"decoder_input_ids", "labels"} & batch.keys():
            with evaluating(model):
                completed[-1] |= _generated(model, to_device(dict(batch), device_of(model)), max_new_tokens, options)
    return completed


def _generated(
    model: PreTrainedModel, batch: dict[str, Tensor], count: int, options: Mapping[str, object]
) -> dict[str, Tensor]:
    # Only in a dict does Whisper return the tokens of its prompt too.
    settings = {"max_new_tokens": count, "num_return_sequences": 1, "return_dict_in_generate": True, **options}
    tokens = model.generate(**batch, **settings)["sequences"][:, :-1].cpu()  # type: ignore[operator]
    ends = model.generation_config.eos_token_id
    ended = torch.isin(tokens, torch.tensor([] if ends is None else ends))
    ended[:, 0] = False  # BART starts with the token that ends a text.
    return {"decoder_input_ids": tokens, "decoder_attention_mask": (ended.cumsum(1) == 0).long()}
