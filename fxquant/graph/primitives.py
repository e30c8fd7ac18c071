"""Tells single operations from modules whose forward is code to look into."""

import torch
from torch import nn
from torch.nn.utils import parametrize

from fxquant.graph.bytecode import TORCH
from fxquant.graph.ops import module_op
from fxquant.utils.modules import user_class

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def defined_by_torch(module: nn.Module) -> bool:
    cls = user_class(module)
    code = getattr(cls.forward, "__code__", None)
    overridden = getattr(getattr(cls, "_conv_forward", None), "__code__", code)
    return all(each is None or each.co_filename.startswith(TORCH) for each in (code, overridden))


def is_primitive(module: nn.Module) -> bool:
    """Return whether a module is one operation, with no layers inside to prepare."""
    if module_op(module) or isinstance(module, torch.jit.ScriptModule | parametrize.ParametrizationList):
        return True
    inner = set(module._modules) - {"parametrizations"}
    is_replaced = "forward" in vars(module) or "_own_forward" in vars(module)
    return defined_by_torch(module) and not (inner or isinstance(module, CONTAINERS) or is_replaced)
