"""An example may have an axis of length 0 or 1, as a decoder's first step does."""

import pytest
import torch
from torch import nn

from fxquant.errors import ExportError
from tests.deploy.sessions import Session, assert_same, calibrated_on, deploy

AXES = {"x": {1: "new"}, "past": {1: "old"}, "mask": {1: "total"}}


class Decoder(nn.Module):
    """Its mask is as long as the cache and the new tokens together."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.out = nn.Linear(4, 8), nn.Linear(4, 8), nn.Linear(8, 8)

    def forward(self, x, past, mask):
        keys = torch.cat([past, self.key(x)], 1)
        scores = (self.query(x) @ keys.transpose(1, 2)).masked_fill(~mask[:, None], -1e4)
        return {"y": self.out(scores.softmax(-1) @ keys), "present": keys}


def call(new, old):
    mask = torch.rand(2, old + new) > 0.3
    mask[:, 0] = True
    return {"x": torch.randn(2, new, 4), "past": torch.randn(2, old, 8), "mask": mask}


@pytest.fixture
def prepared():
    return calibrated_on(Decoder(), call(6, 0), call(3, 6))


@pytest.mark.parametrize("new", [1, 3])
def test_a_file_from_an_empty_cache_decodes_step_by_step(prepared, new, tmp_path):
    session, past = Session(deploy(prepared, tmp_path, call(new, 0), dynamic_axes=AXES)), torch.zeros(2, 0, 8)
    for count in (4, 1, 1, 2):
        inputs = call(count, past.shape[1]) | {"past": past}
        outputs = session(**inputs)
        assert_same(prepared(**inputs), outputs)
        past = outputs["present"]


def test_an_empty_axis_may_stay_fixed(prepared, tmp_path):
    session, fresh = Session(deploy(prepared, tmp_path, call(3, 0))), call(3, 0)
    assert_same(prepared(**fresh), session(**fresh))


def test_an_empty_axis_that_cannot_grow_alone_is_refused(prepared, tmp_path):
    with pytest.raises(ExportError, match=r"(?s)'old' is 2.*List all"):
        deploy(prepared, tmp_path, call(3, 0), dynamic_axes={"past": {1: "old"}})
