"""The reasons for which a forward stays Python."""

import inspect
import os
import traceback
from dataclasses import dataclass

from torch import nn

from fxquant.graph.user_code import is_user_file


class Untraceable(BaseException):
    """A forward does something that a graph cannot hold. It is no Exception, so that user code cannot swallow it."""


@dataclass(frozen=True)
class Obstacle:
    """Why a forward stays Python, and where in the source."""

    reason: str
    location: str = ""

    @classmethod
    def from_error(cls, error: BaseException, module: nn.Module) -> "Obstacle":
        """Describe the error that ended the trace of ``module``."""
        reason = str(error) if isinstance(error, Untraceable) else f"tracing it fails: {error}".split("\n")[0]
        frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        frames = [(code, line) for code, line in frames if is_user_file(code.co_filename)]
        if not frames and (code := getattr(inspect.unwrap(type(module).forward), "__code__", None)):
            frames = [(code, code.co_firstlineno)]
        return cls(reason, f"{os.path.basename(frames[-1][0].co_filename)}:{frames[-1][1]}" if frames else "")
