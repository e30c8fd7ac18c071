"""The commands and their options."""

import importlib
import importlib.util
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fxquant.cli.options import Options
from fxquant.cli.output import Result, run
from fxquant.errors import ConfigError

app = typer.Typer(
    help="Quantize a PyTorch model, check the export, and build or time it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, Argument(help="timm:NAME, torchvision:NAME or file.py:factory.", show_default=False)]
Onnx = Annotated[Path, Argument(help="The ONNX file that quantize wrote.", show_default=False)]
Weights = Annotated[Path | None, Option(help="A safetensors file or a state dict, in place of the pretrained weights.")]
Classes = Annotated[int | None, Option(min=1, help="num_classes, for weights with a head of their own.")]
Backend = Annotated[str, Option(help="tensorrt, onnxruntime, openvino or another backend.")]
Config = Annotated[Path | None, Option(help="A YAML file with the keys of the Python config.")]
WeightBits = Annotated[int | None, Option(help="The width of weights.  [default: the backend's]")]
ActivationBits = Annotated[int | None, Option(help="The width of activations.  [default: the backend's]")]
Exclude = Annotated[list[str] | None, Option(help="A layer or pattern to leave in float. Repeat it for more.")]
Size = Annotated[str | None, Option(help="The input as 224, HxW or CxHxW.  [default: the model's]")]
Mean = Annotated[str | None, Option(help="As 0.485,0.456,0.406, for pixels in 0..1.  [default: the model's, or 0]")]
Std = Annotated[str | None, Option(help="As 0.229,0.224,0.225.  [default: the model's, or 1]")]
Letterbox = Annotated[bool, Option("--letterbox", help="Pad images with grey instead of cropping them.")]
Labels = Annotated[str | None, Option(help="A CSV file of file names and class indices, or 'folders'.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
_DATA = "A folder of images at any depth, or a .npy or .npz file."


def _start(command: str, options: dict[str, Any]) -> None:
    """Import the command's module only now, so that help is quick and building needs no torch."""

    def call() -> Result:
        if command != "build" and importlib.util.find_spec("torch") is None:
            raise ConfigError(f"'fxquant {command}' needs torch. Install fxquant with all its dependencies.")
        module = importlib.import_module("fxquant.cli.build" if command == "build" else "fxquant.cli.commands")
        return getattr(module, command)(Options(**options))

    run(call, options["json"])


@app.command()
def quantize(
    model: Model,
    data: Annotated[Path, Option(help=_DATA, show_default=False)],
    out: Annotated[Path, Option(help="The folder to write into.")] = Path("out"),
    name: Annotated[str, Option(help="What the files are named after.")] = "model",
    backend: Backend = "tensorrt",
    weights: Weights = None,
    classes: Classes = None,
    config: Config = None,
    weight_bits: WeightBits = None,
    activation_bits: ActivationBits = None,
    exclude: Exclude = None,
    size: Size = None,
    mean: Mean = None,
    std: Std = None,
    letterbox: Letterbox = False,
    labels: Labels = None,
    calibration: Annotated[int, Option(min=1, help="The most examples to calibrate on.")] = 256,
    evaluation: Annotated[int, Option(min=1, help="The most other examples to measure on.")] = 200,
    batch: Annotated[int | None, Option(min=1, help="Fix the batch size of the export.  [default: dynamic]")] = None,
    fp16: Annotated[bool, Option("--fp16", help="Compute in FP16 what is not quantized.")] = False,
    opset: Annotated[int | None, Option(help="The ONNX opset.  [default: 17 where possible]")] = None,
    tensorrt_version: Annotated[str, Option(help="The release that will read the calibration cache.")] = "10.3.0",
    json: Json = False,
) -> None:
    """Write the backend's files, a checkpoint and a report."""
    _start("quantize", locals())


@app.command()
def plan(
    model: Model,
    backend: Backend = "tensorrt",
    classes: Classes = None,
    config: Config = None,
    weight_bits: WeightBits = None,
    activation_bits: ActivationBits = None,
    exclude: Exclude = None,
    size: Size = None,
    json: Json = False,
) -> None:
    """Show what will be quantized, and why not the rest."""
    _start("plan", locals())


@app.command()
def build(
    onnx: Annotated[Path, Argument(help="A Q/DQ model, or a float one with --table.", show_default=False)],
    out: Annotated[Path | None, Option(help="The engine to write.  [default: beside the model]")] = None,
    table: Annotated[Path | None, Option(help="A calibration cache or a clip-range file.")] = None,
    shape: Annotated[list[str] | None, Option(help="A dynamic input, as x=1x3x64x64,8x3x64x64,32x3x64x64.")] = None,
    timing_cache: Annotated[Path | None, Option(help="A file of kernel timings to read and update.")] = None,
    fp16: Annotated[bool, Option("--fp16", help="Allow FP16 layers. TensorRT 10 only.")] = False,
    dla_core: Annotated[int | None, Option(help="Build for this DLA core of a Jetson.")] = None,
    compute_capability: Annotated[list[str] | None, Option(help="A target GPU, as 8.9. TensorRT-RTX only.")] = None,
    json: Json = False,
) -> None:
    """Build a TensorRT engine, and show which layers run in INT8."""
    _start("build", locals())


@app.command()
def verify(
    model: Model,
    onnx: Onnx,
    checkpoint: Annotated[Path | None, Option(help="What fxquant saved.  [default: beside the ONNX file]")] = None,
    classes: Classes = None,
    json: Json = False,
) -> None:
    """Compare exported files with their checkpoint, layer by layer."""
    _start("verify", locals())


@app.command()
def bench(
    model: Model,
    onnx: Onnx,
    runtime: Annotated[str, Option(help="onnxruntime, openvino, tvm or tensorrt.")] = "onnxruntime",
    batch: Annotated[int, Option(min=1, help="The batch size to time.")] = 1,
    data: Annotated[Path | None, Option(help=f"{_DATA} Without it, only size and latency are measured.")] = None,
    labels: Labels = None,
    evaluation: Annotated[int, Option(min=1, help="The most examples to measure on.")] = 1000,
    weights: Weights = None,
    classes: Classes = None,
    size: Size = None,
    mean: Mean = None,
    std: Std = None,
    letterbox: Letterbox = False,
    json: Json = False,
) -> None:
    """Measure float against quantized on a runtime."""
    _start("bench", locals())


def main() -> None:
    app(prog_name="fxquant")
