"""The settings of a reconstruction, under MQBench's names."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from fxquant.custom_quantizer.rules import is_under
from fxquant.errors import ConfigError, suggest, unknown
from fxquant.observer.base import check_option
from fxquant.utils.logger import logger


@dataclass(frozen=True)
class ReconstructionConfig:
    """The keys of a reconstruction config, with their defaults. docs/ptq.md explains them."""

    pattern: str = "block"
    max_count: int = 300
    prob: float = 1.0
    weight: float = 0.0
    warm_up: float = 0.2
    b_range: Sequence[float] = (20, 2)
    scale_lr: float | None = None
    round_mode: str = "learned_hard_sigmoid"
    keep_gpu: bool = True
    exclude_node_prefix: bool = False
    exclude_node: Sequence[str] = ()
    memory_mib: float = 4096
    checkpoint: str | None = None

    @classmethod
    def parse(cls, config: object) -> "ReconstructionConfig":
        """Return the checked settings of a dict, an EasyDict, a namespace or None."""
        given = dict(config if isinstance(config, Mapping) else getattr(config, "__dict__", {}))
        if config is not None and not given and not isinstance(config, Mapping):
            raise ConfigError(f"The config must be a dict, not {config!r}.")
        known = [each.name for each in dataclasses.fields(cls)]
        for key in given.keys() - set(known):
            raise unknown("key in the reconstruction config:", key, known)
        parsed = cls(**given)
        for key, choices in (("pattern", ("layer", "block")), ("round_mode", (cls.round_mode,))):
            if getattr(parsed, key) not in choices:
                raise unknown(key, getattr(parsed, key), choices)
        for key, high in (("max_count", 1e9), ("prob", 1), ("weight", 1e6), ("warm_up", 1), ("memory_mib", 1e9)):
            check_option(key, getattr(parsed, key), 0, high)
        check_option("scale_lr", parsed.scale_lr or 0, 0, 1)
        if not isinstance(parsed.b_range, Sequence) or len(parsed.b_range) != 2:
            raise ConfigError(f"'b_range' must be two numbers, such as [20, 2], not {parsed.b_range!r}.")
        return parsed

    def excluded(self, layers: Collection[str]) -> set[str]:
        """Return the ``layers`` that ``exclude_node`` covers, and warn of each prefix that covers none."""
        found: set[str] = set()
        for prefix in [self.exclude_node] if isinstance(self.exclude_node, str) else self.exclude_node:
            # MQBench's prefixes are of fx node names, in which dots are underscores.
            covered = {name for name in layers if name.replace(".", "_").startswith(prefix.replace(".", "_"))}
            if not covered:
                hint = suggest(prefix, layers)
                logger.warning("%r in 'exclude_node' matches no layer that is fitted. %s", prefix, hint)
            found |= covered
        return found


def module_filter(model: nn.Module, names: Collection[str] | None) -> Callable[[str], bool]:
    """Return a test of whether a layer is, or lies in, one of the named modules. Without names, every layer does."""
    known = dict(model.named_modules())
    for name in set(names or ()) - known.keys():
        raise unknown("module", name, known)
    return lambda layer: not names or any(is_under(layer, name) for name in names)
