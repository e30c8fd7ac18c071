"""What a backend is: a table of what a runtime can compute in integers, and of where it rounds."""

import enum
from dataclasses import dataclass

from fxquant.config import QuantizerSettings
from fxquant.formats import FORMATS
from fxquant.kinds import PRODUCTS, Kind
from fxquant.scheme import QuantizeScheme


class BackendType(str, enum.Enum):
    """The built-in backends. Wherever one is taken, its name in any case works too."""

    Tensorrt = "Tensorrt"
    Tensorrt_DLA = "Tensorrt_DLA"
    ONNXRuntime = "ONNXRuntime"
    OPENVINO = "OPENVINO"
    QDQ = "QDQ"
    Academic = "Academic"
    Academic_NLP = "Academic_NLP"
    Tensorrt_NLP = "Tensorrt_NLP"
    SNPE = "SNPE"
    PPLW8A16 = "PPLW8A16"
    PPLCUDA = "PPLCUDA"
    Vitis = "Vitis"
    Tengine_u8 = "Tengine_u8"
    NNIE = "NNIE"
    STPU = "STPU"
    ONNX_QNN = "ONNX_QNN"


@dataclass(frozen=True)
class Limits:
    """The schemes that a runtime can run, for weights or for activations."""

    max_bit: int = 16
    asymmetric: bool = True
    unsigned: bool = True
    per_channel: bool = True
    lowest_code: bool = True  # Whether a signed code may be -2^(bit-1).
    numbers: tuple[str, ...] = ("int",)
    blocks: bool = False
    fixed: tuple[str, ...] = ()  # The keys of the scheme that must stay as the backend has them.

    def violation(self, scheme: QuantizeScheme, default: QuantizeScheme) -> str | None:
        """The setting to change, if ``scheme`` is out of reach."""
        faults = {
            f"'bit' to {self.max_bit} or less": scheme.bit > self.max_bit,
            "'symmetry' to True": not scheme.symmetry and not self.asymmetric,
            "'unsigned' to False": scheme.unsigned and not self.unsigned,
            "'per_channel' to False": scheme.per_channel and not self.per_channel,
            f"'number' to {self.numbers[0]!r}": scheme.number not in self.numbers,
            "'block_size' to 0": scheme.block_size and not self.blocks,
        }
        for key in self.fixed:
            faults[f"{key!r} to {getattr(default, key)!r}"] = getattr(scheme, key) != getattr(default, key)
        return " and ".join(remedy for remedy, broken in faults.items() if broken) or None


_ANYTHING = Limits(numbers=tuple(FORMATS), blocks=True)


@dataclass(frozen=True)
class Backend:
    """All that the planner and the exporter know of a runtime."""

    name: str
    weight: QuantizerSettings
    activation: QuantizerSettings
    weight_limits: Limits = _ANYTHING
    activation_limits: Limits = _ANYTHING
    # Kinds whose operands are quantized, and kinds whose results are.
    inputs: frozenset[Kind] = PRODUCTS
    outputs: frozenset[Kind] = frozenset()
    # Kinds that run in integers between two layers, if their operands are integers already.
    propagates: frozenset[Kind] = frozenset()
    # Kinds whose result keeps the grid of their operands.
    shares_scale: frozenset[Kind] = frozenset()
    # Kinds that fuse with a following add, if its other operand is quantized.
    residual: frozenset[Kind] = frozenset()
    folds: bool = True  # BN, constant scales and shifts, and ReLU fuse into the layer before them.
    bias_bit: int = 0  # 32 for the accumulator's grid, 8 for a power-of-two grid of its own, 0 for float.
    patch_products: bool = False  # A patch embedding runs as a matrix product.
    unsigned_after_relu: bool = False
    edge_bit: int | None = None  # The least precision of the first and the last layers.
    table: bool = False  # A calibration table is written, and needs a range for every tensor.
    writers: tuple[str, ...] = ()  # The formats to write besides the Q/DQ graph.
    opset: int = 17  # The default. TensorRT 8.6 knows no later one.
    qdq_suffix: str = ""  # Where the Q/DQ graph goes, if a writer takes its usual name.
    float_weights: bool = False  # The Q/DQ graph holds float weights and quantizes them, instead of their codes.
    rounds_float_layers: bool = False  # The runtime quantizes a float layer between a DQ and a Q, unless it is hidden.
