"""The kinds of operation, in which passes, backends and fusion rules speak of torch's and ONNX's operations alike."""

import enum


class Kind(enum.Enum):
    """What an operation computes, however it is spelled."""

    CONV = "conv"
    DECONV = "deconv"
    LINEAR = "linear"
    MATMUL = "matmul"
    ATTENTION = "attention"
    EMBEDDING = "embedding"  # The op table has neither this kind nor the next, which only plans name.
    RECURRENT = "recurrent"
    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"
    CONCAT = "concat"
    RELU = "relu"
    RELU6 = "relu6"
    ACTIVATION = "activation"
    SOFTMAX = "softmax"
    BATCH_NORM = "batch_norm"
    NORM = "norm"
    MAX_POOL = "max_pool"
    AVG_POOL = "avg_pool"
    UPSAMPLE = "upsample"  # Nearest neighbour: it only repeats values.
    RESIZE = "resize"
    RESHAPE = "reshape"  # Rearranges or selects values, perhaps as a view.
    # Only ONNX graphs tell the next three from RESHAPE.
    SELECT = "select"  # Takes some of the values: a slice, a split or a gather.
    REPEAT = "repeat"  # Broadcasts or tiles.
    PAD = "pad"
    DROPOUT = "dropout"
    DROP_PATH = "drop_path"
    IDENTITY = "identity"
    METADATA = "metadata"  # Reads sizes and types, not values.


LAYERS = frozenset({Kind.CONV, Kind.DECONV, Kind.LINEAR})
PRODUCTS = LAYERS | {Kind.MATMUL, Kind.ATTENTION}
ARITHMETIC = frozenset({Kind.ADD, Kind.SUB, Kind.MUL, Kind.DIV})
ALIASING = frozenset({Kind.RESHAPE, Kind.DROPOUT, Kind.DROP_PATH, Kind.IDENTITY})  # These may return their input.
RECTIFIERS = frozenset({Kind.RELU, Kind.RELU6})
