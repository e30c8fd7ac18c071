"""What each release of TensorRT takes. The exported files, the printed commands and the build options follow from it.

The opsets and number types are those in the operator list and the changelog of NVIDIA's ONNX parser, the options those
of trtexec's source, and the DLA's releases those in NVIDIA's guide "Working with DLA".
"""

import re
from dataclasses import dataclass

from fxquant.errors import ConfigError

Version = tuple[int, int, int]

DEFAULT_VERSION = "10.3.0"
"""JetPack 6's release. Its Q/DQ files also suit every later one."""

_NUMBERS = r"v?(\d{1,2})(?:\.(\d{1,2})(?:\.(\d{1,2}))?)?(?:\.\d+)?(?:\.?(?:post|dev|rc|a|b)\d+|[-+]\S+)?"
_VERSION = re.compile(_NUMBERS, re.IGNORECASE)
_RTX = re.compile(rf"(?:tensorrt[-_ ])?rtx(?:[-_ ]?{_NUMBERS})?|v?1\.\d+(?:\.\d+){{0,2}}", re.IGNORECASE)


@dataclass(frozen=True)
class Release:
    """The releases of TensorRT from ``since`` up to the next row of `RELEASES`."""

    since: Version
    highest_opset: int
    numbers: tuple[str, ...]  # The quantized types that it reads, among int8, fp8, int4, nvfp4 and mxfp8.
    strongly_typed: bool = True  # The Q/DQ route takes its types from the graph, so FP16 is written into the file.
    takes_tables: bool = False  # It can choose precisions itself, by the INT8 and FP16 flags and a calibration table.
    has_dla: bool = False  # The DLA takes the table route where there is one, and else the Q/DQ route.
    deconv_per_channel: bool = True  # A transposed convolution's Q/DQ may have a scale for each output channel.
    has_nms: bool = True  # It builds the operator NonMaxSuppression.
    executable: str = "trtexec"


_INT8 = ("int8",)
_INT4 = (*_INT8, "fp8", "int4")
_ALL = (*_INT4, "nvfp4", "mxfp8")

# 10.0 reads only the Q/DQ nodes of opset 21, and 10.8 only those of opset 23, which their new types need.
RELEASES = (
    Release((5, 0, 0), 17, _INT8, strongly_typed=False, takes_tables=True, has_dla=True, deconv_per_channel=False),
    Release((9, 0, 0), 19, (*_INT8, "fp8"), takes_tables=True),
    Release((10, 0, 0), 21, _INT4, takes_tables=True, has_dla=True),
    Release((10, 6, 0), 22, _INT4, takes_tables=True, has_dla=True),
    Release((10, 8, 0), 23, (*_INT4, "nvfp4"), takes_tables=True),
    Release((10, 12, 0), 23, _ALL, takes_tables=True),
    Release((10, 14, 0), 24, _ALL, takes_tables=True),
    Release((11, 0, 0), 24, _ALL),
    Release((11, 4, 1), 24, _ALL, has_dla=True),
    Release((11, 5, 0), 25, _ALL, has_dla=True),
)
RTX = Release((1, 0, 0), 24, _ALL, has_nms=False, executable="tensorrt_rtx")


def release_of(tensorrt_version: str) -> Release:
    """Return what a release takes. It is given as in ``tensorrt.__version__``, or as "rtx" for TensorRT-RTX."""
    if isinstance(tensorrt_version, str) and _RTX.fullmatch(tensorrt_version.strip()):
        return RTX
    version = parse_version(tensorrt_version)
    return next(row for row in reversed(RELEASES) if row.since <= version)


def parse_version(text: str) -> Version:
    """Return the first three numbers of a version of TensorRT, other than TensorRT-RTX."""
    # A float is refused because 10.10 would read as 10.1.
    match = _VERSION.fullmatch(text.strip()) if isinstance(text, str) else None
    major, minor, patch = (int(part or 0) for part in match.groups()) if match else (0, 0, 0)
    # A calibration cache names its release, so one that takes tables needs the second number.
    if match is None or (major, minor, patch) < RELEASES[0].since or (match[2] is None and major < 11):
        raise ConfigError(
            f"{text!r} is not a TensorRT version. Give the string in tensorrt.__version__, like '8.6.1' or '10.3', "
            "or '11' or 'rtx'."
        )
    return major, minor, patch
