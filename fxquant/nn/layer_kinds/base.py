"""What planning, folding, fitting and the forward pass ask of a layer with a weight."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from fxquant.kinds import Kind


class LayerKind(ABC):
    """Describes one layer. It never reads the weight, which a parametrization may have to compute."""

    classes: ClassVar[tuple[type[nn.Module], ...]]
    op_kind: ClassVar[Kind]  # The name by which backends and the op table know the operation.
    weight_axis: ClassVar[int] = 0  # The axis of the weight that holds the output channels.

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    @abstractmethod
    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None) -> Tensor:
        """Return the result of the layer's operation with the given weight and bias."""

    @property
    @abstractmethod
    def weight_shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def input_channels(self) -> int: ...

    @property
    @abstractmethod
    def output_channels(self) -> int: ...

    @property
    def groups(self) -> int:
        return 1

    @property
    def spatial_dims(self) -> int:
        """The number of axes that follow the channels in the input and in the output."""
        return 0

    @property
    def channel_axis(self) -> int:
        """The axis of the input and of the output that holds the channels, counted from the end."""
        return -1 - self.spatial_dims

    @property
    def is_depthwise(self) -> bool:
        """Whether there are several groups, each with one input channel and one output channel."""
        return 1 < self.groups == self.input_channels == self.output_channels
