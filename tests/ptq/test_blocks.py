"""Fitting weights in blocks: ranges, error feedback, column scales and the wider head."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxquant
from fxquant.analysis.baseline import Baseline
from fxquant.errors import ConfigError
from fxquant.fake_quantize.rounding import rounded
from fxquant.ptq.block_ranges import best_block_grids
from fxquant.ptq.core.channel_flow import rescalable_channels
from fxquant.ptq.core.inspection import Survey
from fxquant.ptq.core.sample import Sample
from fxquant.ptq.weight_rounding import round_with_feedback
from fxquant.scheme import QuantizeScheme, split_blocks
from tests.helpers import calibrated, export, run, snr


class Logits(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder
        for name, parameter in decoder.named_parameters():
            if parameter.dim() == 1 and name.endswith("weight"):  # Trained norms have channels of all sizes.
                parameter.data.log_normal_(0, 1)

    def forward(self, ids):
        return self.decoder(ids, use_cache=False).logits


def llama():
    sizes = {"hidden_size": 80, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=200, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    return Logits(transformers.LlamaForCausalLM(config)).eval()


def gpt2():
    config = transformers.GPT2Config(vocab_size=200, n_embd=80, n_layer=1, n_head=2, n_positions=32)
    return Logits(transformers.GPT2LMHeadModel(config)).eval()


@pytest.mark.parametrize(("build", "backend", "rescaled"), [(llama, "onnxruntime", 6), (gpt2, "openvino", 2)])
def test_a_decoder_is_fitted_saved_and_exported(build, backend, rescaled, tmp_path):
    model, batches, ids = build(), torch.randint(200, (5, 8, 32)), torch.randint(200, (2, 20))
    fitted = fxquant.quantize(model, list(batches), backend, "int4", progress=False)
    plain = calibrated(model, backend, fxquant.get_config(fitted), batches[0])
    assert fxquant.get_accuracy(fitted)["steps"] == {"column scales": True, "weights": True}
    assert snr(model(ids), fitted(ids)) > snr(model(ids), plain(ids)) + 3
    assert sum(key.endswith("column_scale") for key in fitted.state_dict()) == rescaled
    assert fitted.decoder.lm_head.weight_fake_quant.bitwidth == 8
    fxquant.save(fitted, tmp_path / "saved")
    assert torch.equal(fxquant.load(model, tmp_path / "saved")(ids), fitted(ids))
    result = export(fitted, tmp_path, ids)
    assert snr(fitted(ids), run(result.onnx, ids, runtime=backend)) > 50
    # The analyses compare each fitted weight with the float one, rescaled alike.
    baseline = Baseline.of(fitted, batch := Sample.of(fitted, [ids]).batches[0])
    assert not baseline.notes
    assert all(6 < snr(x.weight, baseline.operands(x).weight) < 60 for x in Survey(baseline.model, batch).calls)


class Block(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.norm, self.up, self.down, self.use = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32), use

    def forward(self, x):
        normed = self.norm(x)
        y = self.up(normed)
        return self.use(self, normed, y)


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda self, normed, y: self.down(y), {"up", "down"}),
        (lambda self, normed, y: self.down(y.tanh()), {"up"}),
        (lambda self, normed, y: self.down(y * y), {"up"}),
        (lambda self, normed, y: self.down(y.mT), {"up"}),
        (lambda self, normed, y: self.down(y) + normed, {"down"}),
        (lambda self, normed, y: (self.down(y), normed), {"down"}),
        (lambda self, normed, y: self.down(y) + self.norm.weight.sum(), {"down"}),
    ],
)
def test_channels_are_rescaled_only_where_the_result_stays(use, expected):
    model, x = Block(use).eval(), torch.randn(2, 32, 32)
    prepared = calibrated(model, "openvino", fxquant.int4_config("openvino", block_size=16), x)
    groups = rescalable_channels(prepared, Sample.of(prepared, [x]).batches)
    assert {name for each in groups for name in each.readers} == expected
    for each in groups:
        each.rescale(torch.rand(32) + 0.5)
    fxquant.disable_all(prepared)
    assert snr(model(x), prepared(x)) > 100


def test_the_head_is_wider_unless_the_config_names_it():
    model, batches = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)), list(torch.randn(5, 16, 64))
    config = fxquant.int4_config("onnxruntime")
    for layers, bits in (({}, [4, 8]), ({"2": {"w_qscheme": {"bit": 4}}}, [4, 4])):
        fitted = fxquant.quantize(model, batches, "onnxruntime", config | {"layers": layers}, progress=False)
        assert [op.weight.scheme.bit for op in fxquant.get_plan(fitted).ops] == bits
    with pytest.raises(ConfigError, match="int4"):
        fxquant.quantize(model, batches, "onnxruntime", "int-4")


@given(st.integers(0, 99), st.integers(1, 70), st.booleans())
def test_searched_ranges_lose_no_block_anything(seed, width, symmetry):
    torch.manual_seed(seed)
    weight, costs, scheme = torch.randn(5, width), torch.rand(width), QuantizeScheme(symmetry, bit=4, block_size=16)
    blocks, errors = split_blocks(weight, 16), []
    for grid in (best_block_grids(weight, costs, scheme), scheme.fit(*blocks.aminmax(dim=2))):
        values = rounded(blocks, *(each.reshape(5, -1, 1) for each in grid), scheme.quant_min, scheme.quant_max)
        errors.append(((values - blocks).square() * split_blocks(costs, 16)).sum(2))
    assert (errors[0] <= errors[1] * 1.001 + 1e-9).all()


def test_feedback_crosses_blocks_of_other_scales():
    x = torch.randn(1, 400, 8) @ torch.randn(1, 8, 64) + 0.1 * torch.randn(1, 400, 64)
    steps, sizes, limit = (
        torch.rand(1, 32, 64) * 8 - 4,
        torch.rand(1, 32, 4).repeat_interleave(16, 2) + 0.3,
        torch.tensor(7.0),
    )
    codes = round_with_feedback(steps, -limit, limit, x.mT @ x / 400, 0.01, sizes=sizes).round()
    fed, nearest = ((x @ ((each - steps) * sizes).mT).norm() for each in (codes, steps.round()))
    assert fed < nearest / 2
