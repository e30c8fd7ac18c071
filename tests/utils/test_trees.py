import collections
import dataclasses
import types

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from fxquant.utils.trees import map_tensors, named_outputs, tensors_in

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    image: object
    note: str = "kept"


class Wrapping(collections.abc.MutableMapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Registered:
    def __init__(self, *items):
        self.items = items


pytree.register_pytree_node(Registered, lambda each: (list(each.items), None), lambda items, _: Registered(*items))

CONTAINERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: {"z": a, 1: b},
    lambda a, b: Frozen([a, b]),
    lambda a, b: Wrapping(z=a, a=b),
    lambda a, b: Dotted(z=a, a=b),
    lambda a, b: collections.UserDict(z=a, a=b),
    lambda a, b: types.MappingProxyType({"z": a, "a": b}),
    Pair,
    Registered,
]
TREES = st.recursive(
    st.sampled_from([torch.zeros(1), None, "z", 1]),
    lambda inner: st.builds(lambda make, a, b: make(a, b), st.sampled_from(CONTAINERS), inner, inner),
    max_leaves=8,
)


@settings(max_examples=100)
@given(TREES)
def test_mapping_keeps_types_names_and_order_and_leaves_the_original(tree):
    before, numbers = list(tensors_in(tree, "x")), iter(range(1, 99))
    mapped = map_tensors(lambda x: x + next(numbers), tree)
    assert type(mapped) is type(tree)
    assert [(name, x.item()) for name, x in tensors_in(mapped, "x")] == [
        (name, number) for number, (name, _) in enumerate(before, 1)
    ]
    assert not any(x.item() for _, x in tensors_in(tree, "x"))


def test_output_names():
    x = torch.zeros(1)
    assert list(named_outputs(x)) == ["output"]
    assert list(named_outputs((x, Pair(x, None), Registered(x)))) == ["output_0", "output_1_left", "output_2_0"]
    assert list(named_outputs({"a": [x], "a_0": x, "b": Frozen(x)})) == ["a_0", "a_0_", "b_image"]
