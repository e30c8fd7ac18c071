"""Decoding with given tokens, from the steps of a model or from their files, to compare both with ``generate``."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from fxquant.integrations.transformers.steps import (
    PAST,
    PRESENT,
    CausalStep,
    EncoderStep,
    FirstStep,
    LaterStep,
    Run,
    Tensors,
)
from fxquant.runtime.loading import load_runtime, runtime_errors
from fxquant.utils.metrics import Agreement

NEW_TOKENS = 8


@dataclass(frozen=True)
class Prompt:
    """The decoder's first ``tokens`` and their ``mask``, and what an encoder reads."""

    tokens: Tensor
    mask: Tensor
    source: Tensors

    def padded_on_the_right(self) -> "Prompt":
        order = (1 - self.mask).argsort(dim=1, stable=True)
        return Prompt(self.tokens.gather(1, order), self.mask.gather(1, order), self.source)


def prompts_from(model: PreTrainedModel, example: Mapping[str, Tensor], start: int) -> list[Prompt]:
    """Return a padded batch, and a short and a long prompt, made of the example. A decoder begins with ``start``."""
    data = example[name := model.main_input_name]
    if name != "input_ids":
        sources = [{name: data[torch.arange(count) % len(data)].float()} for count in (2, 1)]
    else:
        text = data[example.get("attention_mask", torch.ones_like(data)).bool()].long()
        longest = min(getattr(model.config, "max_position_embeddings", 1 << 20) - NEW_TOKENS, 40)
        shapes = [(min(longest, 12), min(longest - 1, 7)), (1,), (longest,)]
        sources = [_batch(text, lengths, pads_left=not model.config.is_encoder_decoder) for lengths in shapes]
    if not model.config.is_encoder_decoder:
        return [Prompt(each["input_ids"], each["attention_mask"], {}) for each in sources]
    starts = (torch.full((len(each[name]), length), start) for each, length in zip(sources, (3, 1, 1), strict=False))
    return [Prompt(tokens, torch.ones_like(tokens), each) for tokens, each in zip(starts, sources, strict=True)]


def _batch(text: Tensor, lengths: Sequence[int], pads_left: bool) -> Tensors:
    """Return rows of ``text`` that have these lengths. Under the mask lies text too, which must not matter."""
    width = max(lengths)
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    tokens = text[torch.arange(mask.numel()) % len(text)].view_as(mask)
    return {"input_ids": tokens, "attention_mask": mask.flip(1) if pads_left else mask}


class Generated(NamedTuple):
    """The new ``tokens``, the ``logits`` from which each was chosen, and the cache after them."""

    tokens: Tensor
    logits: Tensor
    cache: object


def generate(model: PreTrainedModel, prompt: Prompt, count: int = NEW_TOKENS) -> Generated:
    """Return the result of transformers' own greedy loop, with no rule that bans or forces tokens or ends it early."""
    given = {"input_ids": prompt.tokens, "attention_mask": prompt.mask}
    start = None
    if prompt.source:
        given, start = prompt.source | {"decoder_input_ids": prompt.tokens}, int(prompt.tokens[0, 0])
    # What a config leaves unset is taken from the model's.
    own, model.generation_config = model.generation_config, GenerationConfig(decoder_start_token_id=start)
    try:
        options = {"use_cache": True, "return_dict_in_generate": True, "output_logits": True}
        result = GenerationMixin.generate(model, **given, max_new_tokens=count, **options)
        return Generated(result.sequences[:, -count:], torch.stack(result.logits, 1), result.cache)
    finally:
        model.generation_config = own


def decode(runs: Mapping[str, Run], prompt: Prompt, further: Sequence[Tensor], empty: Tensors) -> Iterator[Tensor]:
    """Yield the logits of the token after the prompt, and after each run of ``further`` tokens.

    ``runs`` has a function for each file, and ``empty`` the cache of one example before a decoder's first step.
    """
    mask, file = prompt.mask, FirstStep.file if prompt.source else CausalStep.file
    given = {name: x.expand(len(mask), -1, -1, -1).contiguous() for name, x in empty.items()}
    if prompt.source:
        given = {"encoder_hidden_states": runs[EncoderStep.file](prompt.source)["last_hidden_state"]}
        given |= {f"encoder_{name}": x for name, x in prompt.source.items() if name == "attention_mask"}
    for index, tokens in enumerate([prompt.tokens, *further]):
        mask = F.pad(mask, (0, tokens.shape[1] if index else 0), value=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        results = runs[file](given | {"input_ids": tokens, "attention_mask": mask, "position_ids": positions})
        logits = results.pop("logits")
        last = (mask[:, -logits.shape[1] :] * torch.arange(logits.shape[1])).argmax(1)
        yield logits[torch.arange(len(logits)), last]
        given |= {name.replace(PRESENT, PAST): x for name, x in results.items()}
        file = LaterStep.file if prompt.source else file


def open_file(path: Path) -> Run:
    """Return a function that runs a file in a session with no settings, as the generation loops do."""
    ort, remedy = load_runtime("onnxruntime"), "Exclude the layer that it names, and report the fault."
    options = ort.SessionOptions()
    options.log_severity_level = 4
    with runtime_errors(f"ONNX Runtime cannot load {path.name}", remedy):
        session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])

    def run(given: Tensors) -> Tensors:
        with runtime_errors(f"ONNX Runtime cannot run {path.name}", remedy):
            results = session.run(None, {x.name: given[x.name].contiguous().numpy() for x in session.get_inputs()})
        return {each.name: torch.from_numpy(x) for each, x in zip(session.get_outputs(), results, strict=True)}

    return run


def level(exact: Tensor, found: Tensor) -> float:
    """Return the signal to noise of logits in dB, without each token's mean, which the softmax ignores."""
    agreement = Agreement()
    agreement.add(*(x - x.mean(-1, keepdim=True) for x in (exact, found)))
    return agreement.snr
