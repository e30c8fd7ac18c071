"""The options of all commands. ``app.py`` says which command takes which, with their help and their defaults."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    """The values given to one command. An option that the command does not have is empty."""

    json: bool = False
    # The model and its config.
    model: str = ""
    weights: Path | None = None
    classes: int | None = None
    backend: str = ""
    config: Path | None = None
    weight_bits: int | None = None
    activation_bits: int | None = None
    exclude: Sequence[str] | None = None
    # The data.
    data: Path | None = None
    labels: str | None = None
    size: str | None = None
    mean: str | None = None
    std: str | None = None
    letterbox: bool = False
    calibration: int = 0
    evaluation: int = 0
    batch: int | None = None
    # The export.
    out: Path | None = None
    name: str = ""
    fp16: bool = False
    opset: int | None = None
    tensorrt_version: str = ""
    # An exported file, and what builds or runs it.
    onnx: Path = Path()
    checkpoint: Path | None = None
    runtime: str = ""
    table: Path | None = None
    shape: Sequence[str] | None = None
    timing_cache: Path | None = None
    dla_core: int | None = None
    compute_capability: Sequence[str] | None = None
