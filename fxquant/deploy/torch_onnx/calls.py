"""Runs a call of a prepared model under ``torch.onnx.export`` or ``torch.export``, so that it leaves Q/DQ nodes.

Such an exporter calls the model once, and gives no chance to edit the graph. So each quantizer makes its marker when
it is called, apart from the trace. The passes of ``convert_deploy`` turn that one marker into nodes, which are then
repeated on the traced tensors.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.call_sites import Sites
from fxquant.custom_quantizer.preparation import backends_in
from fxquant.deploy.export.flat_model import require_quantizing
from fxquant.deploy.markers import (
    Marker,
    activation_marker,
    marker_name,
    operand_markers,
    require_calibrated_weight,
    stored_table,
)
from fxquant.deploy.torch_onnx.barriers import Barriers
from fxquant.deploy.torch_onnx.real_values import RealValues, has_fake_tensors
from fxquant.deploy.torch_onnx.spelling import Spelling
from fxquant.deploy.traced_nodes import SafeSpellings
from fxquant.errors import ExportError
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn import QuantizedLayer
from fxquant.nn.batch_norm import is_fixed
from fxquant.nn.embedding import QuantizedEmbedding
from fxquant.nn.interception import intercept
from fxquant.nn.parts import standalone
from fxquant.nn.ranges import quantizers
from fxquant.nn.recurrent import QuantizedRecurrent, Recurrence, Results, with_matrices
from fxquant.nn.weights import Operands, QuantizedWeights
from fxquant.utils.exporters import handling_export
from fxquant.utils.logger import logger
from fxquant.utils.trees import map_tensors


def exported_call[Result](module: nn.Module, call: Callable[[], Result]) -> Result:
    """Return the result of the outermost ``call`` of a prepared model or of a part, which is ``module``."""
    with handling_export():
        if not (torch.jit.is_tracing() or has_fake_tensors()):  # It is another thread that exports.
            return call()
        model = standalone(module)
        _check(model)
        backend = next(iter(backends_in(model).values()), None)
        if backend is None:  # Nothing in this part is quantized.
            return call()
        writer = _Writer(model, backend)
        handlers = intercept(
            model,
            activation=writer.activation,
            operands=writer.operands,
            range_only=_unobserved,
            lookup=writer.lookup,
            recurrence=writer.recurrence,
        )
        with _final(model), handlers, writer.values, writer.barriers, SafeSpellings():
            return call()


def _check(model: nn.Module) -> None:
    """Raise if the model is in a state in which it does not compute what a file can."""
    require_quantizing(model)
    for name, module in model.named_modules():
        has_live_norm = isinstance(module, QuantizedLayer) and module.bn is not None and not is_fixed(module.bn)
        if has_live_norm or (isinstance(module, QuantizedWeights) and module.training):
            raise ExportError(f"{name!r} is in train mode, which has no Q/DQ form. Call model.eval() before exporting.")


@contextmanager
def _final(model: nn.Module) -> Iterator[None]:
    """Let no range change and no quantizer be made, for a while."""
    changes: list[tuple[nn.Module, str, bool]] = [(each, "_observing", False) for each in quantizers(model).values()]
    changes += [(each, "closed", True) for each in model.modules() if isinstance(each, Sites)]
    with ExitStack() as stack:
        for module, name, value in changes:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


def _unobserved(name: str, observer: nn.Module, own: Callable[..., object], x: object) -> object:
    return x


class _Writer:
    """The handlers that stand in for the quantizers."""

    def __init__(self, model: nn.Module, backend: Backend) -> None:
        self.model = model
        self.backend, self.values, self.barriers = backend, RealValues(), Barriers(backend.rounds_float_layers)
        self._spellings: dict[tuple[str, int], Spelling] = {}

    def activation(
        self, name: str, quantizer: FakeQuantize, own: Callable[..., object], x: object, on_grid: bool = False
    ) -> object:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return x
        if not quantizer.quantizing:  # It may still smooth. Its own forward would ask for the size of x.
            x, inverse = (x, None) if on_grid else (quantizer.smoothed(x), quantizer.inverse_smoothing_scale)
            return x if inverse is None else x * inverse
        _require_float32(name, x)
        name, rank, device = marker_name(name, quantizer, on_grid), x.dim(), x.device
        if (name, rank) not in self._spellings:
            self._spellings[name, rank] = self.values.apart(
                [quantizer], lambda: self._spell(activation_marker(name, quantizer, rank, on_grid), rank, device)
            )
        return self._spellings[name, rank].apply(x, self.barriers)

    def operands(
        self, name: str, layer: QuantizedWeights, compute: Callable[..., Operands], *args: object, **kwargs: object
    ) -> Operands:
        def spellings(*args: object) -> list[Spelling | None]:
            require_calibrated_weight(name, layer)
            made = compute(*args, **kwargs)
            _require_float32(name, made.weight)
            markers = operand_markers(name, made)
            return [
                None if each is None else self._spell(each, made.weight.dim(), made.weight.device) for each in markers
            ]

        modules = [each for each in (layer, getattr(layer, "bn", None), *args) if isinstance(each, nn.Module)]
        found = self.values.apart(modules, spellings, *(self.values.of(each, name) for each in args))
        weight, bias = (None if each is None else each.apply(None, self.barriers) for each in found)
        assert weight is not None
        # ONNX Runtime takes an input with dynamic scales for a float one, and would round it again.
        is_dynamic = any(isinstance(each, FakeQuantize) and each.scheme.dynamic for each in args)
        return Operands(self.barriers.hidden(weight) if is_dynamic else weight, bias)

    def lookup(
        self, name: str, table: QuantizedEmbedding, own: Callable[..., Tensor], ids: Tensor, gather: object
    ) -> Tensor:
        _require_float32(name, table.weight)
        stored = self.values.apart([self.model], lambda: stored_table(name, table))  # Its head may be anywhere.
        return self.values.apart([], torch.inference_mode(False)(map_tensors), Tensor.clone, stored).values(ids)

    def recurrence(
        self, name: str, layer: QuantizedRecurrent, own: Recurrence, function: Recurrence, args: Sequence[Any]
    ) -> Results:
        logger.warning(
            f"torch's exporters write {name!r} in float, with its weights on their grids. "
            "fxquant.convert_deploy writes its integers."
        )

        def rounded(weight: Tensor) -> Tensor:
            real = self.values.of(weight, name)
            return self.values.apart(
                [layer], torch.inference_mode(False)(lambda: layer.rounded_rows(real.detach()).weight)
            )

        return function(*with_matrices(args, rounded))

    def _spell(self, marker: Marker, rank: int, device: torch.device) -> Spelling:
        return Spelling(marker, self.backend, rank, device)


def _require_float32(name: str, x: Tensor) -> None:
    if x.dtype != torch.float32:
        raise ExportError(
            f"{name!r} computes in {x.dtype}, and its Q/DQ nodes in float32. Export model.float() without autocast, "
            "or use fxquant.convert_deploy, which writes FP16 where it is safe."
        )
