"""What planning, folding, fitting and the forward pass ask of a layer with a weight."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from fxquant.kinds import Kind


class LayerKind(ABC):
    """Describes one layer. It never reads the weight, which a parametrization may have to compute."""

    classes: ClassVar[tuple[type[nn.Module], ...]]  # Their forward takes one tensor, named ``input``.
    op_kind: ClassVar[Kind]  # The name by which backends and the op table know the operation.
    weight_axis: ClassVar[int] = 0  # The axis of the weight that holds the output channels.
    weight_shape: tuple[int, ...]
    input_channels: int
    output_channels: int
    groups = 1
    spatial_dims = 0  # The number of axes that follow the channels in the input and in the output.
    sums_whole_windows = False  # Whether each result has a term for every weight, so that a bias can undo an offset.

    @abstractmethod
    def __init__(self, layer: nn.Module) -> None:
        """Set the sizes above from ``layer``."""

    @abstractmethod
    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None) -> Tensor:
        """Return the result of the layer's operation with the given weight and bias.

        PTQ fits a weight only if it is passed as it is to ``F.linear`` or a convolution of ``torch.nn.functional``.
        """

    @property
    def channel_axis(self) -> int:
        """The axis of the input and of the output that holds the channels, counted from the end."""
        return -1 - self.spatial_dims

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.input_channels == self.output_channels
