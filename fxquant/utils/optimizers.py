"""Notices parameters that a model gains after its optimizer was made."""

import contextlib
import gc
from collections.abc import Iterator

from torch import nn
from torch.optim import Optimizer

from fxquant.utils.logger import logger


@contextlib.contextmanager
def checking_optimizers(model: nn.Module, function: str) -> Iterator[None]:
    """Warn if ``function``, the body of the block, gives ``model`` parameters that an existing optimizer lacks."""
    before = set(model.parameters())
    yield
    new = [name for name, each in model.named_parameters() if each.requires_grad and each not in before]
    # Nothing but the garbage collector lists optimizers.
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)] if new else []
    if any(not before.isdisjoint(group["params"]) for x in optimizers for group in vars(x).get("param_groups", ())):
        logger.warning(
            "%s has added %d parameters, such as %r, which the optimizer that was made earlier does not have. They "
            "will not train, and their gradients will pile up. Make the optimizer again.",
            function,
            len(new),
            new[0],
        )
