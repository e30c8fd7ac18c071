"""Notices parameters that a model gains after its optimizer was made. They would neither train nor be zeroed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim import Optimizer

from fxquant.utils.logger import logger


@contextmanager
def checking_optimizers(model: nn.Module, function: str) -> Iterator[None]:
    """Warn if ``function``, the body of the block, gives ``model`` parameters that an existing optimizer lacks."""
    before = set(model.parameters())
    yield
    new = [name for name, each in model.named_parameters() if each.requires_grad and each not in before]
    if new and _is_optimized(before):
        logger.warning(
            "%s has added %d parameters, such as %r, which the optimizer that was made earlier does not have. They "
            "will not train, and their gradients will pile up. Make the optimizer again.",
            function,
            len(new),
            new[0],
        )


def _is_optimized(parameters: set[nn.Parameter]) -> bool:
    """Return whether an optimizer holds one of ``parameters``. Nothing but the garbage collector lists optimizers."""
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
    groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
    return any(not parameters.isdisjoint(group["params"]) for group in groups)
