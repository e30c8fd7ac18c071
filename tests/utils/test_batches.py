import pytest
import torch

from fxquant.errors import CalibrationError
from fxquant.utils.batches import Labelled, arguments

X, DENSE, LABELS, PADDING = torch.randn(4, 5, 3), torch.rand(4, 5, 3), torch.arange(4), torch.ones(4, 5)


@pytest.mark.parametrize(
    ("forward", "batch", "count"),
    [
        (lambda x: 0, (X, DENSE), 1),
        (lambda x, y: 0, (X, DENSE, LABELS), 2),
        (lambda x, targets=None: 0, (X, DENSE), 1),
        (lambda x, features=False: 0, (X, DENSE), 1),
        (lambda x, attn_mask=None: 0, (X, LABELS), 1),
        (lambda x, mask=None: 0, (X, PADDING), 2),
        (lambda x, prior=None: 0, (X, DENSE, LABELS), 2),
        (lambda x, lengths=None: 0, Labelled(X, LABELS), 1),
        (lambda x, *args: 0, (X, [{}, {"boxes": DENSE, "labels": LABELS}]), 1),
        (lambda x, prompts: 0, (X, [{"boxes": DENSE, "labels": LABELS}]), 2),
    ],
)
def test_items_that_can_only_be_one_thing(forward, batch, count):
    args, kwargs = arguments(forward, batch)
    assert [id(each) for each in args] == [id(each) for each in batch[:count]] and not kwargs


@pytest.mark.parametrize(
    ("forward", "item"),
    [
        (lambda x, prompts=None: 0, [{"boxes": DENSE}]),
        (lambda x, prior=None: 0, DENSE),
        (lambda x, mask=None: 0, DENSE),
        (lambda x, lengths=None: 0, LABELS),
    ],
)
def test_an_item_that_could_be_a_target_or_an_input_is_refused(forward, item):
    with pytest.raises(CalibrationError, match=r"could be a target.*dict"):
        arguments(forward, (X, item))
    assert len(arguments(forward, (X, item), labelled=False)[0]) == 2


def test_keys_reach_kwargs_and_a_misspelt_one_is_refused():
    batch = {"x": X, "mask": PADDING}
    assert arguments(lambda x, **options: 0, batch)[1].keys() == {"x", "mask"}
    assert arguments(lambda x: 0, batch)[1].keys() == {"x"}
    with pytest.raises(CalibrationError, match=r"'mask'.*'attention_mask'"):
        arguments(lambda x, attention_mask=None: 0, batch)
