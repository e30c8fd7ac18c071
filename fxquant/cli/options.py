"""The options of each command. Typer reads a class's fields as the options, and its docstring as the help."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fxquant.errors import ConfigError
from fxquant.runtime.releases import DEFAULT_VERSION

_Onnx = Annotated[Path, Argument(help="The ONNX file that quantize wrote.", show_default=False)]
_Size = Annotated[str | None, Option(help="The input as 224, HxW or CxHxW.  [default: the model's]")]
_Mean = Annotated[str | None, Option(help="As 0.485,0.456,0.406, for pixels in 0..1.  [default: the model's, or 0]")]
_Weights = Annotated[Path | None, Option(help="A safetensors file or a state dict, in place of pretrained weights.")]
_Shapes = Annotated[list[str] | None, Option(help="A dynamic input, as x=1x3x64x64,8x3x64x64,32x3x64x64.")]
_TimingCache = Annotated[Path | None, Option(help="A file of kernel timings to read and update.")]
_DlaCore = Annotated[int | None, Option(help="Build for this DLA core of a Jetson.")]
_End2End = Annotated[bool, Option("--end2end", help="Take the head of a YOLO26 checkpoint that needs no NMS.")]
_MODEL = (
    "timm:NAME, torchvision:NAME, hf:NAME or a folder of transformers, file.py:factory, or an Ultralytics checkpoint "
    "such as best.pt."
)
_DATA = (
    "A folder of images at any depth, a .npy or .npz file, a text file for a model of transformers, or the data.yaml "
    "of an Ultralytics checkpoint."
)
_Length = Annotated[
    int | None, Option(min=2, help="The most tokens in an example of a text file.  [default: 512; a decoder: 256]")
]

_LABELS = (
    "A CSV file of file names and class indices, or 'folders'; or YOLO's folder, COCO's JSON or a folder of masks."
)
_TASKS = "yolo, end-to-end, detr, detr-sigmoid, torchvision, semantic, none or file.py:function"


@dataclass(kw_only=True)
class Command:
    json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False


def refuse(options: Command, names: Iterable[str], reason: str) -> None:
    """Raise if one of these options was given. ``reason`` goes on from its name."""
    if given := [name for name in names if getattr(options, name, None)]:
        raise ConfigError(f"--{given[0].replace('_', '-')} {reason}. Leave it out.")


@dataclass(kw_only=True)
class ModelCommand(Command):
    model: Annotated[str, Argument(help=_MODEL, show_default=False)]
    classes: Annotated[int | None, Option(min=1, help="num_classes, for weights with a head of their own.")] = None
    run_code: Annotated[bool, Option("--run-code", help="Run the code in a .pt model, or that of an hf: model.")] = (
        False
    )
    model_class: Annotated[
        str | None, Option(help="A class of transformers, such as AutoModel.  [default: the one in the model's config]")
    ] = None

    @property
    def is_pretrained(self) -> bool:
        """Whether the model is one of Hugging Face's transformers."""
        return self.model.startswith("hf:") or os.path.isdir(self.model)

    @property
    def is_checkpoint(self) -> bool:
        """Whether the model is a checkpoint of Ultralytics."""
        return self.model.lower().endswith(".pt")


@dataclass(kw_only=True)
class ConfigOptions:
    backend: Annotated[
        str | None, Option(help="tensorrt, onnxruntime, openvino or another.  [default: tensorrt; hf: onnxruntime]")
    ] = None
    config: Annotated[Path | None, Option(help="A YAML file with the keys of the Python config, or int4.")] = None
    weight_bits: Annotated[int | None, Option(help="The width of weights.  [default: the backend's]")] = None
    activation_bits: Annotated[int | None, Option(help="The width of activations.  [default: the backend's]")] = None
    exclude: Annotated[list[str] | None, Option(help="A layer or pattern to leave in float. Repeat for more.")] = None


@dataclass(kw_only=True)
class ImageOptions:
    size: _Size = None
    mean: _Mean = None
    std: Annotated[str | None, Option(help="As 0.229,0.224,0.225.  [default: the model's, or 1]")] = None
    letterbox: Annotated[bool, Option("--letterbox", help="Pad images with grey instead of cropping them.")] = False
    stretch: Annotated[bool, Option("--stretch", help="Resize both sides of images instead of cropping them.")] = False
    labels: Annotated[str | None, Option(help=_LABELS)] = None
    task: Annotated[str | None, Option(help=f"How to read outputs: {_TASKS}.  [default: recognized if sure]")] = None
    confidence: Annotated[float | None, Option(help="The score from which a float box counts as true.")] = None
    names: Annotated[Path | None, Option(help="The model's classes, one in each line.  [default: the model's]")] = None


@dataclass(kw_only=True)
class Quantize(ImageOptions, ConfigOptions, ModelCommand):
    """Write the backend's files, a checkpoint and a report."""

    data: Annotated[Path, Option(help=_DATA, show_default=False)]
    weights: _Weights = None
    length: _Length = None
    calibration: Annotated[int, Option(min=1, help="The most examples to calibrate on.")] = 256
    evaluation: Annotated[int, Option(min=1, help="The most other examples to measure on.")] = 200
    out: Annotated[Path, Option(help="The folder to write into.")] = Path("out")
    name: Annotated[str, Option(help="What the files are named after.")] = "model"
    batch: Annotated[
        int | None, Option(min=1, help="Fix the batch size of the export.  [default: dynamic; YOLO: 1]")
    ] = None
    fp16: Annotated[
        bool | None, Option("--fp16/--no-fp16", help="Compute in FP16 what is not quantized.  [default: for TensorRT]")
    ] = None
    packed: Annotated[bool, Option("--packed", help="Write the checkpoint at the size of its integers.")] = False
    end2end: _End2End = False
    nms: Annotated[bool, Option("--nms", help="Put NMS into the export of an Ultralytics checkpoint.")] = False
    proof: Annotated[bool, Option("--proof", help="Write the files that 'fxquant prove' needs on the device.")] = False
    opset: Annotated[int | None, Option(help="The ONNX opset.  [default: 17 where possible]")] = None
    tensorrt_version: Annotated[str, Option(help="The TensorRT that will read the files, as 8.6, 11 or rtx.")] = (
        DEFAULT_VERSION
    )


@dataclass(kw_only=True)
class Plan(ConfigOptions, ModelCommand):
    """Show what will be quantized, and why not the rest."""

    size: _Size = None
    weights: _Weights = None
    end2end: _End2End = False


@dataclass(kw_only=True)
class Build(Command):
    """Build a TensorRT engine, and show which layers run in INT8."""

    onnx: Annotated[Path, Argument(help="A Q/DQ model, or a float one with --table.", show_default=False)]
    out: Annotated[Path | None, Option(help="The engine to write.  [default: beside the model]")] = None
    table: Annotated[Path | None, Option(help="A calibration cache or a clip-range file.")] = None
    shape: _Shapes = None
    timing_cache: _TimingCache = None
    fp16: Annotated[
        bool | None,
        Option("--fp16/--no-fp16", help="FP16 for what an FP32 file leaves float.  [default: the export's]"),
    ] = None
    dla_core: _DlaCore = None
    compute_capability: Annotated[list[str] | None, Option(help="A target GPU, as 8.9. TensorRT-RTX only.")] = None
    header: Annotated[bool, Option(help="Start a YOLO model's engine with the metadata that Ultralytics reads.")] = True


@dataclass(kw_only=True)
class Prove(Command):
    """Run an export here, compare it with the simulation, and time it against float.

    The exit status is 0 if every route matches, 3 if one differs, and 4 if one could not be run or judged.
    """

    onnx: Annotated[Path, Argument(help="The ONNX file of an export that has a proof.", show_default=False)]
    runtime: Annotated[str | None, Option(help="tensorrt, onnxruntime, openvino or tvm.  [default: the backend's]")] = (
        None
    )
    route: Annotated[str | None, Option(help="The one route to check, as qdq or table.  [default: all]")] = None
    shape: _Shapes = None
    out: Annotated[Path | None, Option(help="A folder in which to keep the engines that match.")] = None
    engine: Annotated[Path | None, Option(help="An engine to check, in place of building one.")] = None
    library: Annotated[str | None, Option(help="tensorrt or tensorrt_rtx.  [default: the first installed]")] = None
    timing_cache: _TimingCache = None
    dla_core: _DlaCore = None
    threads: Annotated[int | None, Option(min=1, help="The threads of a CPU runtime.")] = None


@dataclass(kw_only=True)
class Verify(ModelCommand):
    """Compare exported files with their checkpoint, layer by layer."""

    onnx: _Onnx
    checkpoint: Annotated[Path | None, Option(help="What fxquant saved.  [default: beside the ONNX file]")] = None


@dataclass(kw_only=True)
class Bench(ImageOptions, ModelCommand):
    """Measure float against quantized on a runtime."""

    onnx: _Onnx
    data: Annotated[Path | None, Option(help=f"{_DATA} Without it, only size and latency are measured.")] = None
    weights: _Weights = None
    length: _Length = None
    evaluation: Annotated[int, Option(min=1, help="The most examples to measure on.")] = 1000
    runtime: Annotated[str, Option(help="onnxruntime, openvino, tvm or tensorrt.")] = "onnxruntime"
    batch: Annotated[int, Option(min=1, help="The batch size to time.")] = 1
