"""Comparing a fast path with the separate steps."""

import copy
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.helpers import snr


class Block(nn.Module):
    def __init__(self, functional=False, **options):
        super().__init__()
        self.functional, self.options = functional, options
        self.norm, self.qkv, self.gelu = nn.LayerNorm(16, 1e-2), nn.Linear(16, 48), nn.GELU("tanh")
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        normed = F.layer_norm(x, (16,), self.norm.weight, eps=1e-2) if self.functional else self.norm(x)
        q, k, v = self.qkv(normed).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        x = x + F.scaled_dot_product_attention(q, k, v, **self.options).transpose(1, 2).flatten(2)
        y = self.up(self.norm(x))
        return x + self.down(F.gelu(y, approximate="tanh") if self.functional else self.gelu(y))


@contextmanager
def reference_path():
    fxquant.set_acceleration(False)
    try:
        yield
    finally:
        fxquant.set_acceleration(True)


def hooked(prepared):
    """Return a copy that takes the separate steps, since a hook must see each of them."""
    plain = copy.deepcopy(prepared)
    for module in plain.modules():
        module.register_forward_hook(lambda *_: None)
    return plain


def backward_nodes(y):
    seen, pending = set(), [y.grad_fn]
    while pending:
        seen.add(node := pending.pop())
        pending += [each for each, _ in node.next_functions if each and each not in seen]
    return " ".join(each.name() for each in seen)


def assert_same_gradients(losses, models, least):
    gradients = (
        torch.autograd.grad(loss, list(m.parameters()), materialize_grads=True)
        for loss, m in zip(losses, models, strict=True)
    )
    assert all(torch.equal(theirs, ours) or snr(theirs, ours) > least for ours, theirs in zip(*gradients, strict=True))


def saved_bytes(model, x):
    """Return the bytes, other than parameters, that a training pass saves for the backward pass."""
    storages, own = {}, {each.untyped_storage()._cdata for each in model.parameters()}

    def note(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = model.train()(x)
    return y.requires_grad * sum(each.nbytes() for key, each in storages.items() if key not in own)
