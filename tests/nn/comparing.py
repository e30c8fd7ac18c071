"""Comparing a fast path with the separate steps."""

import copy

import torch

from tests.helpers import snr


def watched(prepared):
    """A copy that takes the separate steps, since a hook must see each of them."""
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
    """What a training pass keeps for the backward pass."""
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = model.train()(x)
    return y.requires_grad * sum(sizes.values())
