"""A prepared model's pickle holds the float model and a checkpoint, and gives the same model back."""

import copy
import io
import multiprocessing
import pickle
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import fxquant
from fxquant.errors import CheckpointError
from fxquant.nn.ranges import quantizers
from tests.api.pickled_model import Pickled
from tests.graph import models
from tests.helpers import Residual, calibrated, flat, images, lively, train

FIXTURE = Path(__file__).parent / "fixtures" / "format2.pt"


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def loaded(data, **options):
    return torch.load(io.BytesIO(data), **{"weights_only": False} | options)


def fxquant_names(data):
    archive = zipfile.ZipFile(io.BytesIO(data))
    code = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return {name for op, name, _ in pickletools.genops(code) if op.name == "GLOBAL" and name.startswith("fxquant")}


def assert_same(model, twin, x):
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    for what in (lambda each: each.training, lambda each: [p.requires_grad for p in each.parameters(False)], repr):
        assert [*map(what, twin.modules())] == [*map(what, model.modules())]
    outputs = []
    for each in (model, twin):
        torch.manual_seed(0)
        outputs.append(flat(copy.deepcopy(each)(x)))
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


def with_frozen_norms():
    return nn.Sequential(nn.Conv2d(3, 8, 3), FrozenBatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))


def untraced_sequential():
    return nn.Sequential(nn.Conv2d(3, 3, 1), models.ValueBranch())


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (Residual, fxquant.convert_merge_bn),
        (Pickled, fxquant.enable_calibration),
        (with_frozen_norms, fxquant.freeze_bn),
        (untraced_sequential, None),
    ],
)
def test_a_pickle_names_one_function_and_gives_the_model_back(build, change):
    model = calibrated(lively(build())).train()
    if change:
        change(model)
    next(model.children()).eval()
    next(each for name, each in model.named_parameters() if name.endswith("scale")).requires_grad_(False)
    model.names = {0: "cat"}
    data = saved({"ema": nn.Sequential(model)})
    assert fxquant_names(data) == {"fxquant unpickle_model"}
    twin = loaded(data)["ema"][0]
    assert_same(model, twin, images())
    assert twin.names == {0: "cat"}


def test_half_precision_leaves_the_scales_alone():
    model = calibrated(lively(Pickled()))
    half = copy.deepcopy(model).half()
    with torch.inference_mode():
        twin = loaded(saved(half), map_location="cpu")
    data = saved(twin)
    assert fxquant_names(data) == {"fxquant unpickle_model"}
    twin = loaded(data).float()
    assert_same(half.float(), twin, images())
    for name, each in quantizers(model).items():
        assert each.for_weight or torch.equal(twin.get_submodule(name).scale, each.scale)
    with pytest.raises(CheckpointError, match="meta"):
        loaded(saved(model), map_location="meta")


@pytest.mark.parametrize("optimizer_first", [False, True])
def test_an_optimizer_and_a_part_in_the_same_pickle_belong_to_the_model(optimizer_first):
    model = calibrated(lively(Residual()))
    optimizer = torch.optim.Adam(model.parameters())
    loss = model(images()).sum()
    order = slice(None, None, -1 if optimizer_first else 1)
    twin, part, its_optimizer = loaded(saved([model, model.stem, optimizer][order]))[order]
    loss.backward()  # Saving has written to no tensor.
    assert part is twin.stem
    assert [*map(id, twin.parameters())] == [*map(id, its_optimizer.param_groups[0]["params"])]


def test_a_model_that_refers_to_itself():
    model = calibrated(lively(Residual()))
    model.criterion = {"model": model, "head": model.fc}
    twin = loaded(saved(model))
    assert twin.criterion["model"] is twin and twin.criterion["head"] is twin.fc


def test_a_model_that_is_not_calibrated_yet_goes_on_as_it_would_have():
    model = fxquant.prepare_by_platform(lively(Pickled()), "tensorrt")
    twin, x = loaded(saved(model)), images()
    assert_same(train(model, x), train(twin, x), x)


def test_what_a_checkpoint_cannot_hold_is_pickled_as_it_is(caplog):
    def doubled(module):
        (output,) = module.graph.find_nodes(op="output")
        with module.graph.inserting_before(output):
            output.args = (module.graph.call_function(torch.mul, (output.args[0], 2)),)

    model = calibrated(lively(Residual()), config={"extra_passes": [doubled]})
    twin, part = loaded(saved([model, model.stem]))
    assert "Only this release" in caplog.text and "extra_passes" in caplog.text and part is twin.stem
    assert_same(model, twin, images())
    assert_same(model, loaded(saved(twin)), images())


def test_copies_are_not_prepared_again():
    model = calibrated(lively(Residual()))
    assert copy.deepcopy(model)._live.program is model._live.program
    assert copy.copy(model).fc is model.fc


def test_to_float():
    model = lively(with_frozen_norms())
    prepared = calibrated(model, freeze_bn=True)
    result = fxquant.to_float(prepared)
    assert [*map(type, result.modules())] == [*map(type, model.modules())] and not fxquant_names(saved(result))
    assert_same(model, result, images())


def test_a_new_process_trains_the_shared_model():
    model = calibrated(lively(Residual())).share_memory()
    before = copy.deepcopy(dict(model.named_parameters()))
    process = multiprocessing.get_context("spawn").Process(target=train, args=(model, images()))
    process.start()
    process.join()
    moved = {name for name, each in model.named_parameters() if not torch.equal(each, before[name])}
    assert process.exitcode == 0 and "fc.weight" in moved and any(name.endswith("scale") for name in moved)


def test_the_pickle_of_an_earlier_release_opens_without_running_other_code():
    allowed = [fxquant.unpickle_model, Pickled, nn.Sequential, nn.Conv2d, nn.BatchNorm2d, nn.ReLU, set]
    with torch.serialization.safe_globals(allowed):
        model, x, expected = torch.load(FIXTURE, weights_only=True)
    torch.testing.assert_close(model.float()(x), expected)
    assert not torch.allclose(fxquant.to_float(model)(x), expected, atol=1e-4)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), expected)
