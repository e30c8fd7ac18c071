"""Tells modules that are a single operation from those whose forward is code to trace."""

import torch
from torch import nn
from torch.nn.utils import parametrize

from fxquant.graph.ops import module_op
from fxquant.graph.user_code import TORCH_FOLDER
from fxquant.utils.modules import has_replaced_forward, user_class

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def defined_by_torch(module: nn.Module) -> bool:
    """Return whether a module computes with torch's own code, even if its class is a subclass."""
    cls = user_class(module)
    code = getattr(cls.forward, "__code__", None)
    overridden = getattr(getattr(cls, "_conv_forward", None), "__code__", code)
    return all(each is None or each.co_filename.startswith(TORCH_FOLDER) for each in (code, overridden))


def is_primitive(module: nn.Module) -> bool:
    """Return whether a module is one operation, with no layers inside to prepare."""
    if module_op(module) or isinstance(module, torch.jit.ScriptModule | parametrize.ParametrizationList):
        return True
    inner = set(module._modules) - {"parametrizations"}
    return defined_by_torch(module) and not (inner or isinstance(module, CONTAINERS) or has_replaced_forward(module))
