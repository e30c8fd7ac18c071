"""The ``build`` command."""

import dataclasses

from fxquant.cli.options import Build
from fxquant.cli.output import Result
from fxquant.errors import ConfigError
from fxquant.runtime import build_engine
from fxquant.runtime.profiles import Shapes


def build(options: Build) -> Result:
    report = build_engine(
        options.onnx,
        options.out or options.onnx.with_suffix(".engine"),
        table=options.table,
        shapes=parse_shapes(options.shape),
        timing_cache=options.timing_cache,
        fp16=options.fp16,
        dla_core=options.dla_core,
        compute_capability=options.compute_capability or None,
        header=options.header,
    )
    float_layers = [layer.name for layer in report.float_weighted_layers]
    return Result(str(report), dataclasses.asdict(report) | {"float_layers": float_layers})


def parse_shapes(texts: list[str] | None) -> Shapes | None:
    return dict(map(_profile, texts or ())) or None


def _profile(text: str) -> tuple[str, tuple[tuple[int, ...], ...]]:
    name, _, shapes = text.rpartition("=")
    try:
        smallest, usual, largest = (tuple(map(int, shape.lower().split("x"))) for shape in shapes.split(","))
    except ValueError:
        raise ConfigError(f"--shape {text!r} must be NAME=MIN,OPT,MAX, as x=1x3x64x64,8x3x64x64,32x3x64x64.") from None
    return name, (smallest, usual, largest)
