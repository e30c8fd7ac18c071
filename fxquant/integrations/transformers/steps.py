"""The calls that generation makes of a model, each as a module from named tensors to named tensors: one for each file.

The names of the files and of their tensors are Optimum's. For a decoder, onnxruntime-genai takes the same.
"""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

Tensors = dict[str, Tensor]
Run = Callable[[Tensors], Tensors]
"""Runs a step or its file. It takes what it needs of the tensors."""

PAST, PRESENT = "past_key_values", "present"
TOTAL = "total_sequence_length"
_BATCH, _NEW, _CACHED, _SOURCE = "batch_size", "sequence_length", "past_sequence_length", "encoder_sequence_length"


class Step(nn.Module):
    """One kind of call of ``model``, whose decoder has ``layers`` layers."""

    file: ClassVar[str]

    def __init__(self, model: PreTrainedModel, layers: int) -> None:
        super().__init__()
        self.model, self.layers, self.training = model, layers, False
        self.parameter_names = frozenset(inspect.signature(model.forward).parameters)
        self.reads_text = model.main_input_name == "input_ids"

    @abstractmethod
    def inputs(self) -> dict[str, dict[int, str]]:
        """Return the names of the inputs, in order, each with its dynamic axes."""

    @abstractmethod
    def outputs(self) -> dict[str, dict[int, str]]:
        """Return the names of the outputs, in order, each with its dynamic axes."""

    @abstractmethod
    def compute(self, given: Tensors) -> Sequence[Tensor]:
        """Call the model, and return the outputs in order."""

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.compute(dict(zip(self.inputs(), tensors, strict=True))))

    def run(self, given: Tensors) -> Tensors:
        return dict(zip(self.outputs(), self(*(given[name] for name in self.inputs())), strict=True))

    def cache_names(self, prefix: str, *parts: str) -> list[str]:
        """Return the names of a cache's tensors, layer by layer."""
        ends = [f"{part}{end}" for part in parts or ("",) for end in ("key", "value")]
        return [f"{prefix}.{layer}.{end}" for layer in range(self.layers) for end in ends]

    def cache_axes(self, prefix: str, length: str, *parts: str) -> dict[str, dict[int, str]]:
        names = self.cache_names(prefix, *parts)
        return {name: {0: _BATCH, 2: self.source_axis if ".encoder." in name else length} for name in names}

    def cache_of(self, given: Tensors, *parts: str) -> DynamicCache:
        """Return a cache that holds the tensors given. Its own way to take them would copy them."""
        cache, tensors = DynamicCache(), [given[name] for name in self.cache_names(PAST, *parts)]
        for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
            cache.layers.append(layer := DynamicLayer())
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        return cache

    @property
    def source_axis(self) -> str:
        """The name of the encoder's length. It is empty for Whisper, which takes only one length."""
        return _SOURCE if self.reads_text else ""


class CausalStep(Step):
    """A decoder's call on a prompt, for which the cache is empty, or on further tokens."""

    file = "model.onnx"

    def __init__(self, model: PreTrainedModel, layers: int, all_logits: bool) -> None:
        super().__init__(model, layers)
        self.all_logits = all_logits

    def inputs(self) -> dict[str, dict[int, str]]:
        tokens = {"input_ids": {0: _BATCH, 1: _NEW}, "attention_mask": {0: _BATCH, 1: TOTAL}}
        positions = {"position_ids": {0: _BATCH, 1: _NEW}} if "position_ids" in self.parameter_names else {}
        return tokens | positions | self.cache_axes(PAST, _CACHED)

    def outputs(self) -> dict[str, dict[int, str]]:
        return {"logits": {0: _BATCH, 1: _NEW if self.all_logits else ""}} | self.cache_axes(PRESENT, TOTAL)

    def compute(self, given: Tensors) -> Sequence[Tensor]:
        tokens, mask, cache = given["input_ids"], given["attention_mask"], self.cache_of(given)
        cached = given[f"{PAST}.0.key"].shape[2]
        torch._check(mask.shape[1] == cached + tokens.shape[1], lambda: "The mask must cover all tokens.")
        is_real, options = mask[:, cached:], {}
        if "position_ids" in given:  # Loops give padding different positions, and dynamic ranges would follow them.
            options["position_ids"] = given["position_ids"] * is_real
        # onnxruntime-genai pads on the right, so the last token need not stand in the last column.
        last = (is_real * torch.arange(tokens.shape[1])).argmax(1, keepdim=True)
        if not self.all_logits and "logits_to_keep" in self.parameter_names:
            options["logits_to_keep"] = last
        with _AnyBatch() if torch.compiler.is_exporting() else nullcontext():
            logits = self.model(input_ids=tokens, attention_mask=mask, cache=cache, use_cache=True, **options)[0]
        if not self.all_logits and "logits_to_keep" not in options:
            logits = _take_rows(logits, last[..., None], 1)
        return logits, *_tensors(cache)


class EncoderStep(Step):
    """An encoder-decoder's one call of its encoder."""

    file = "encoder_model.onnx"

    def inputs(self) -> dict[str, dict[int, str]]:
        names = ["input_ids", "attention_mask"] if self.reads_text else [self.model.main_input_name]
        return {name: {0: _BATCH, 1: self.source_axis} for name in names}

    def outputs(self) -> dict[str, dict[int, str]]:
        return {"last_hidden_state": {0: _BATCH, 1: self.source_axis}}

    def compute(self, given: Tensors) -> Sequence[Tensor]:
        return [self.model.get_encoder()(**given)[0]]


class FirstStep(Step):
    """An encoder-decoder's first call of its decoder, which computes the keys and values of the encoder's result."""

    file = "decoder_model.onnx"

    def inputs(self) -> dict[str, dict[int, str]]:
        names = ["encoder_hidden_states", *["encoder_attention_mask"] * self.reads_text]
        return {"input_ids": {0: _BATCH, 1: _NEW}} | {name: {0: _BATCH, 1: self.source_axis} for name in names}

    def outputs(self) -> dict[str, dict[int, str]]:
        return {"logits": {0: _BATCH, 1: _NEW}} | self.cache_axes(PRESENT, _NEW, "decoder.", "encoder.")

    def compute(self, given: Tensors) -> Sequence[Tensor]:
        own, cross = DynamicCache(), DynamicCache()
        logits = self.logits(given, EncoderDecoderCache(own, cross))
        layers = zip(own.layers, cross.layers, strict=True)
        return logits, *(x for pair in layers for layer in pair for x in tensors_of(layer))

    def logits(self, given: Tensors, cache: EncoderDecoderCache) -> Tensor:
        return self.model(
            decoder_input_ids=given["input_ids"],
            encoder_outputs=BaseModelOutput(last_hidden_state=given["encoder_hidden_states"]),
            attention_mask=given.get("encoder_attention_mask"),
            cache=cache,
            use_cache=True,
        )[0]


class LaterStep(FirstStep):
    """An encoder-decoder's further calls of its decoder, which read those keys and values."""

    file = "decoder_with_past_model.onnx"

    def inputs(self) -> dict[str, dict[int, str]]:
        return super().inputs() | self.cache_axes(PAST, _CACHED, "decoder.", "encoder.")

    def outputs(self) -> dict[str, dict[int, str]]:
        return {"logits": {0: _BATCH, 1: _NEW}} | self.cache_axes(PRESENT, TOTAL, "decoder.")

    def compute(self, given: Tensors) -> Sequence[Tensor]:
        own = self.cache_of(given, "decoder.")
        return self.logits(given, EncoderDecoderCache(own, self.cache_of(given, "encoder."))), *_tensors(own)


STEPS = (CausalStep, EncoderStep, FirstStep, LaterStep)


class _AnyBatch(TorchFunctionMode):
    """Replaces ``take_along_dim``, with which transformers keeps some logits. It would fix the sizes of a trace."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        replaced: Callable[..., object] = _take_rows if func is torch.take_along_dim else func
        return replaced(*args, **(kwargs or {}))


def _take_rows(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    return x.gather(dim, indices.expand([-1 if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)]))


def _tensors(cache: DynamicCache) -> Iterator[Tensor]:
    return (x for layer in cache.layers for x in tensors_of(layer))


def tensors_of(layer: object) -> tuple[Tensor, Tensor]:
    """Return the keys and the values that one layer of a cache holds."""
    assert isinstance(layer, DynamicLayer) and layer.keys is not None and layer.values is not None
    return layer.keys, layer.values


def steps_of(model: PreTrainedModel, layers: int, all_logits: bool) -> list[Step]:
    if model.config.is_encoder_decoder:
        return [kind(model, layers) for kind in (EncoderStep, FirstStep, LaterStep)]
    return [CausalStep(model, layers, all_logits)]


def dynamic_axes(step: Step) -> Mapping[str, Mapping[int, str]]:
    named = step.inputs() | step.outputs()
    return {name: {axis: label for axis, label in axes.items() if label} for name, axes in named.items()}
