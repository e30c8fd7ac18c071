"""Every backend's files, read back and replayed."""

import functools

import onnx
import pytest
import torch
import torchvision

import fxquant
from fxquant.errors import ConfigError
from tests.deploy import replay
from tests.helpers import UNet, calibrated, export, images, lively, run, snr, train
from tests.ptq.models import Transformer

TABLES = ["SNPE", "PPLW8A16", "PPLCUDA", "Vitis", "Tengine_u8", "NNIE", "STPU"]
OTHERS = ["ONNX_QNN", "Tensorrt_NLP", "Academic_NLP"]
STAGES = [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]  # Each kind of block in MobileNetV2.
BUILDERS = {
    "resnet18": torchvision.models.resnet18,
    "mobilenet_v2": lambda: torchvision.models.mobilenet_v2(num_classes=16, inverted_residual_setting=STAGES),
    "unet": UNet,
}


@functools.cache
def model_and_input(name):
    torch.manual_seed(0)
    model, x = lively(BUILDERS[name]()), images(4, 16 if name == "unet" else 64)
    torch.optim.swa_utils.update_bn([x], model)
    return model, x


@pytest.mark.parametrize("backend", TABLES + OTHERS)
@pytest.mark.parametrize("name", BUILDERS)
def test_the_files_replay_to_the_simulation(name, backend, tmp_path):
    model, x = model_and_input(name)
    prepared = calibrated(model, backend, batch=x)
    if name == "unet":
        train(prepared, x, steps=2, rate=1e-3)
    result = export(prepared, tmp_path, x)  # This verifies the Q/DQ graph, layer by layer.
    assert result.verification.tensors > 4 and not result.notes
    if backend in OTHERS:
        assert snr(prepared(x), run(result.onnx, x)) > min(50, snr(model(x), prepared(x)))
        return
    # Each layer is given the simulation's input: in a deep random net, one code that flips at a tie spreads to all.
    graph, rounding = replay.read(backend, tmp_path)
    expected = replay.rounded_tensors(result.onnx, x)
    found = replay.replay(graph, rounding, x, expected)
    listed = expected.keys() & rounding.keys() - {"x"}
    assert listed == expected.keys() - {"x"} or (backend == "NNIE" and len(listed) > len(expected) / 2)
    assert min(snr(torch.from_numpy(expected[each]), found[each]) for each in listed) > 45
    explicit = fxquant.create_runner(result.onnx, optimize=False).run({"x": x.numpy()})["output"]
    assert snr(torch.from_numpy(explicit), found["output"]) > 45


def test_onnx_qnn_has_qlinear_operators(tmp_path):
    model, x = model_and_input("resnet18")
    kinds = [
        node.op_type for node in onnx.load(export(calibrated(model, "onnx_qnn", batch=x), tmp_path, x).onnx).graph.node
    ]
    assert [kinds.count(each) for each in ("QLinearConv", "QLinearAdd", "QLinearGlobalAveragePool")] == [20, 8, 1]
    assert set(kinds).isdisjoint({"Conv", "Add", "Relu"})


def test_the_nlp_backends_quantize_attention_and_only_tensorrts_the_residual():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.first, self.last = torch.nn.LayerNorm(8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

        def forward(self, x):
            x = self.norm(x)
            return self.last(x + self.first(x))

    for backend, readers in (("tensorrt_nlp", 2), ("academic_nlp", 1)):
        assert not fxquant.get_plan(calibrated(Transformer(), backend)).float_ops
        assert (
            len(fxquant.get_plan(fxquant.prepare_by_platform(Block(), backend)).tensors[0].taps[0].readers) == readers
        )


@pytest.mark.parametrize(
    ("backend", "scheme", "remedy"),
    [
        ("vitis", {"per_channel": True}, "'per_channel' to False"),
        ("tengine_u8", {"symmetry": True}, "'symmetry' to False"),
        ("pplcuda", {"symmetry": False}, "'symmetry' to True"),
        ("stpu", {"bit": 16}, "'bit' to 8"),
    ],
)
def test_schemes_that_a_format_cannot_hold_fail_at_prepare(backend, scheme, remedy):
    with pytest.raises(ConfigError, match=remedy):
        fxquant.prepare_by_platform(UNet(), backend, {"extra_qconfig_dict": {"w_qscheme": scheme}})
