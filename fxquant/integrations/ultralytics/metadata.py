"""What Ultralytics reads from an exported file to know its task, size and class names."""

import ast
from pathlib import Path
from typing import Any, NamedTuple

from fxquant.errors import ConfigError
from fxquant.integrations.ultralytics.datasets import Size
from fxquant.runtime.onnx_files import load_model


def metadata_of(model: Any, size: Size, batch: int, nms: bool) -> dict[str, str]:
    """Return the entries of an ONNX file. Ultralytics reads those that are not text as Python literals."""
    entries = {
        "task": model.task,
        "head": type(model.model[-1]).__name__,
        "stride": int(model.stride.max()),
        "batch": batch,
        "imgsz": list(size),
        "channels": model.yaml.get("channels", 3),
        "names": dict(model.names),
        "end2end": bool(model.end2end),
        "args": {"batch": batch, "dynamic": False, "nms": nms},
    }
    if model.task == "pose":
        entries["kpt_shape"] = list(model.model[-1].kpt_shape)
    entries |= {name: value for name in ("kpt_names", "colors") if (value := getattr(model, name, None))}
    return {name: str(value) for name, value in entries.items()}


class ExportSettings(NamedTuple):
    size: Size
    end2end: bool
    nms: bool


def export_settings(path: Path) -> ExportSettings:
    """Return what the metadata of an exported file says of its input and its head."""
    entries = {each.key: each.value for each in load_model(path, external_weights=False).metadata_props}
    try:
        (height, width), arguments = (ast.literal_eval(entries[key]) for key in ("imgsz", "args"))
        return ExportSettings((height, width), entries["end2end"] == "True", bool(arguments["nms"]))
    except (KeyError, ValueError, TypeError, SyntaxError):
        raise ConfigError(f"'{path}' lacks Ultralytics' metadata. Write it with 'fxquant quantize best.pt'.") from None
