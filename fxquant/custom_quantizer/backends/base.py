"""A backend is a table of what a runtime computes in integers. The values that many backends share are here too."""

from dataclasses import dataclass, replace

from fxquant.config import QuantizerSettings
from fxquant.formats import FORMATS
from fxquant.kinds import PRODUCTS, Kind
from fxquant.scheme import QuantizeScheme


@dataclass(frozen=True)
class Limits:
    """The schemes that a runtime can run, for weights or for activations."""

    max_bit: int = 16
    asymmetric: bool = True
    unsigned: bool = True
    per_channel: bool = True
    lowest_code: bool = True  # Whether a signed code may be -2^(bit-1).
    numbers: tuple[str, ...] = ("int",)  # The number formats, by their keys in FORMATS.
    blocks: bool = False
    dynamic: bool = False
    block_sizes: tuple[int, ...] = ()  # If it has kernels only for some.
    fixed: tuple[str, ...] = ()  # The keys of the scheme that must stay as the backend has them.

    def violation(self, scheme: QuantizeScheme, default: QuantizeScheme) -> str | None:
        """Return the settings to change if the runtime cannot run ``scheme``. ``default`` is the backend's own."""
        faults = {
            f"'bit' to {self.max_bit} or less": scheme.bit > self.max_bit,
            "'symmetry' to True": not scheme.symmetry and not self.asymmetric,
            "'unsigned' to False": scheme.unsigned and not self.unsigned,
            "'per_channel' to False": scheme.per_channel and not self.per_channel,
            f"'number' to {self.numbers[0]!r}": scheme.format not in map(FORMATS.get, self.numbers),
            "'block_size' to 0": scheme.block_size and not (self.blocks or scheme.dynamic),
            "'dynamic' to False": scheme.dynamic and not self.dynamic,
        }
        if self.block_sizes and scheme.block_size not in self.block_sizes:
            faults[f"'block_size' to one of {self.block_sizes}"] = True
        for key in self.fixed:
            faults[f"{key!r} to {getattr(default, key)!r}"] = getattr(scheme, key) != getattr(default, key)
        return " and ".join(remedy for remedy, broken in faults.items() if broken) or None


_ANYTHING = Limits(numbers=tuple(FORMATS), blocks=True, dynamic=True)


@dataclass(frozen=True)
class Backend:
    """All that the planner and the exporter know of a runtime."""

    name: str
    weight: QuantizerSettings
    activation: QuantizerSettings
    weight_limits: Limits = _ANYTHING
    activation_limits: Limits = _ANYTHING
    inputs: frozenset[Kind] = PRODUCTS  # The kinds whose operands are quantized.
    outputs: frozenset[Kind] = frozenset()  # The kinds whose results are quantized.
    propagates: frozenset[Kind] = frozenset()  # Between two layers, these run in integers if their operands are.
    shares_scale: frozenset[Kind] = frozenset()  # The kinds whose result keeps the grid of their operands.
    residual: frozenset[Kind] = frozenset()  # The layers that fuse with a sum whose other operand is quantized.
    folds: bool = True  # BN, constant scales and shifts, and ReLU fuse into the layer before them.
    bias_bit: int = 0  # 32 for the accumulator's grid, 8 for a power-of-two grid of its own, 0 for float.
    patch_products: bool = False  # A patch embedding runs as a matrix product.
    integer_lstm: bool = False  # An LSTM multiplies integers, and rounds its input and its states for that.
    stores_weights: bool = False  # The weights of embeddings and recurrent layers can be stored as integers.
    unsigned_after_relu: bool = False
    edge_bit: int | None = None  # The least precision of the first and the last layers.
    table: bool = False  # A calibration table is written, and needs a range for every tensor.
    writers: tuple[str, ...] = ()  # The formats to write besides the Q/DQ graph.
    opset: int = 17  # The default. TensorRT 8.6 knows no later one.
    qdq_suffix: str = ""  # The suffix of the Q/DQ graph's file, if a writer takes its usual name.
    float_weights: bool = False  # The Q/DQ graph holds float weights and quantizes them, instead of their codes.
    fp16: bool = False  # By default, an export computes in FP16 whatever is not quantized.
    rewrites: tuple[str, ...] = ()  # The passes that fit the marked graph to the runtime, by their keys in REWRITES.
    on_dla: bool = False  # It runs on NVIDIA's DLA, and the plan names what would fall to the GPU.
    rounds_float_layers: bool = False  # A float layer between a DQ and a Q needs a barrier, or it gets quantized.
    unsigned_codes: bool = False  # The Q/DQ graph writes the int8 codes of activations as uint8.
    integer_products: bool = False  # MatMulInteger is written where the runtime would not fuse the Q/DQ form.
    dense_convs_only: tuple[str, ...] = ()  # The number formats that are slower than FP16 in narrow convolutions.
    # The defaults of weights in blocks, if the runtime has MatMulNBits. It takes them at any width, in BLOCK_LIMITS.
    block_weight: QuantizerSettings | None = None


WEIGHT = QuantizerSettings(
    QuantizeScheme(per_channel=True, symmetric_range=True), "MinMaxObserver", "TrackingFakeQuantize"
)
BLOCK_WEIGHT = QuantizerSettings(QuantizeScheme(per_channel=True), "MinMaxObserver", "BlockFakeQuantize")
ACTIVATION = QuantizerSettings(QuantizeScheme(), "HistogramMSEObserver", "LearnableFakeQuantize")
UINT8_ACTIVATION = replace(ACTIVATION, scheme=QuantizeScheme(symmetry=False))

INT8 = Limits(max_bit=8, asymmetric=False, unsigned=False)
INT8_PER_TENSOR = replace(INT8, per_channel=False)
ANY8_PER_TENSOR = Limits(max_bit=8, per_channel=False)
BLOCK_LIMITS = Limits(max_bit=8, blocks=True, block_sizes=(16, 32, 64, 128, 256))

# The kinds that MQBench quantizes on every accelerator, and all those that an integer-only one runs.
BASE_KINDS = PRODUCTS | {Kind.ADD, Kind.MUL, Kind.AVG_POOL, Kind.MAX_POOL, Kind.UPSAMPLE, Kind.RESIZE, Kind.BATCH_NORM}
EVERY_KIND = BASE_KINDS | {Kind.ACTIVATION, Kind.CONCAT}
