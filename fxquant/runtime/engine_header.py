"""The header by which Ultralytics knows an engine's task, size and class names.

It is the length of a JSON object, as four bytes with the lowest first, and then that object. TensorRT's plan follows.
"""

import json
from collections.abc import Mapping

_REQUIRED = {"task", "names", "stride", "imgsz"}


def header_for(metadata: Mapping[str, str], dla_core: int | None) -> bytes:
    """Return the header for an ONNX model with this ``metadata``, which is empty unless it is Ultralytics'."""
    if not metadata.keys() >= _REQUIRED:
        return b""
    entries: dict[str, object] = {key: value for key, value in metadata.items() if not key.startswith("fxquant")}
    text = json.dumps(entries if dla_core is None else entries | {"dla": dla_core}).encode()
    return len(text).to_bytes(4, "little") + text


def without_header(engine: bytes) -> bytes:
    """Return TensorRT's plan in an engine file."""
    end = 4 + int.from_bytes(engine[:4], "little")
    return engine[end:] if engine[4:5] + engine[end - 1 : end] == b"{}" else engine
