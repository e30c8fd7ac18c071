import importlib.util

import numpy as np
import onnx
import pytest
import torch
import torchvision

from fxquant.errors import ConfigError
from fxquant.runtime import (
    build_engine,
    create_runner,
    format_calibration_cache,
    format_clip_ranges,
    replay_table,
    table_to_qdq,
)
from tests.helpers import Residual, calibrated, export, images, lively, run, snr
from tests.runtime.graphs import model, normal, save

needs_rtx = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs the tensorrt-rtx extra")
IMAGE = "(float[2,4,5,5] x) => (float[2,4,5,5] y)"
W = normal(4, 4, 1, 1)


def upgrade(folder, proto, names):
    (folder / "table").write_text(format_clip_ranges(dict.fromkeys(names, 0.125)))
    result = table_to_qdq(save(proto, folder / "m.onnx"), folder / "table", folder / "qdq.onnx")
    onnx.checker.check_model(result.path, full_check=True)
    return result


def rounded(result):
    sources = (node.input[0] for node in onnx.load(result.path).graph.node if node.op_type == "QuantizeLinear")
    return sorted(name for name in sources if not name.endswith("/weight"))


def build(path, **options):
    return build_engine(path, path.with_suffix(".engine"), library="tensorrt_rtx", **options)


@needs_rtx
def test_table_of_resnet18_gives_the_engine_and_the_values_of_its_qdq_file(tmp_path):
    x = images(1, 32)
    files = export(calibrated(torchvision.models.resnet18().eval(), batch=images(2, 32)), tmp_path, x)
    direct, report = build(files.onnx), build(files.deploy_model, table=files.calibration_cache)
    assert [layer.precision for layer in report.weighted_layers] == ["int8"] * 21 and not report.unmatched
    assert len(report.layers) <= len(direct.layers) and len(report.reformat_layers) <= len(direct.reformat_layers)
    result = table_to_qdq(files.deploy_model, files.clip_ranges, tmp_path / "upgraded.onnx")
    assert snr(run(files.onnx, x), run(result.path, x)) > 50


@needs_rtx
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_old_export_with_batch_norms_and_a_dynamic_batch(tmp_path):
    net, x, path = lively(Residual()), images(8), tmp_path / "float.onnx"
    options = {"opset_version": 9, "do_constant_folding": False, "keep_initializers_as_inputs": True}
    torch.onnx.export(net, (x,), path, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "N"}}, **options)
    probe = onnx.shape_inference.infer_shapes(onnx.load(path))
    assert [node.op_type for node in probe.graph.node].count("BatchNormalization") == 3
    probe.graph.output.extend(value for value in probe.graph.value_info if value.type.tensor_type.elem_type == 1)
    tensors = create_runner(probe).run({"x": x.numpy()}) | {"x": x.numpy()}
    scales = {name: np.abs(array).max() / 127 for name, array in tensors.items() if array.any()}
    table = tmp_path / "calibration.cache"
    table.write_text(format_calibration_cache(scales | {"(Unnamed Layer* 4) [Shuffle]_output": 1}, "8.6"))

    report = build(path, table=table)
    assert [layer.precision for layer in report.weighted_layers] == ["int8"] * 4
    assert report.unmatched == ("(Unnamed Layer* 4) [Shuffle]_output",)
    assert len(report.reformat_layers) == 1
    assert snr(net(x[:3]), run(table_to_qdq(path, table, tmp_path / "qdq.onnx").path, x[:3])) > 30


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("c = Conv(x, w) r = Relu(c) y = Sigmoid(r)", "x"),
        ("c = Conv(x, w) d = Conv(x, w) a = Add(c, d) t = Relu(a) y = Conv(t, w)", "d t x"),
        ("k = Abs(x) m = MatMul(x, v) y = Add(m, k)", "x"),
        ("k = Abs(x) y = MatMul(x, k)", "k x"),
        ("c = MatMul(v, x) y = ConvTranspose<group=4>(c, u)", "c x"),
    ],
)
def test_only_operands_and_skip_inputs_are_rounded(tmp_path, body, expected):
    proto = model(IMAGE, body, w=W, v=normal(5, 5), u=normal(4, 1, 1, 1))
    result = upgrade(tmp_path, proto, ["x", *(node.output[0] for node in proto.graph.node)])
    assert rounded(result) == expected.split() and not result.float_layers
    feed = {"x": normal(2, 4, 5, 5)}
    float_y, y = (torch.from_numpy(create_runner(each).run(feed)["y"]) for each in (proto, result.path))
    assert snr(float_y, y) > 20


def test_sparse_table_with_a_gap_and_a_stray_name(tmp_path, caplog):
    proto = model(IMAGE, "p = MaxPool<kernel_shape=[1,1]>(x) c = Conv(p, w) t = Exp(c) y = Conv(t, w)", w=W)
    result = upgrade(tmp_path, proto, ["x", "stray"])
    assert (rounded(result), result.float_layers, result.unmatched) == (["p"], {"y_node": ("t",)}, ("stray",))
    assert "'stray'" in caplog.text and "'y_node' stays in float" in caplog.text
    with pytest.raises(ConfigError, match=r"No layer can run in INT8.*'p', 't'"):
        upgrade(tmp_path, proto, ["y"])


TYPE = "float[2,4,5,5]"
BRANCHES = f"""y = If(c) <then_branch = t () => ({TYPE} a) {{ a = Conv(h, w) }},
                         else_branch = e () => ({TYPE} b) {{ k = Abs(h) b = Conv(k, w) }}>"""
LOOP = f"""y = Loop(n, c, h) <body = b (int64 i, bool go, {TYPE} k) => (bool on, {TYPE} a) {{
               on = Identity(go) a = Conv(k, w) }}>"""


@pytest.mark.parametrize(("body", "layers"), [(BRANCHES, 3), (LOOP, 2)], ids=["If", "Loop"])
def test_layers_in_a_subgraph_take_their_ranges(tmp_path, body, layers):
    weight = np.eye(4, dtype=np.float32).reshape(4, 4, 1, 1) * np.float32(0.73)
    proto = model(f"({TYPE} x, bool c) => ({TYPE} y)", f"h = Conv(x, w) {body}", w=weight, n=np.int64(1))
    result = upgrade(tmp_path, proto, "xhkaby")
    replay = replay_table(tmp_path / "m.onnx", tmp_path / "table")
    assert not result.float_layers and not replay.float_layers
    x = normal(2, 4, 5, 5)
    expected = np.round(np.round(x * 8) * np.float32(0.73)) / 8 * 0.73
    for each in result.path, replay.model:
        y = create_runner(each, optimize=False).run({"x": x, "c": np.array(True)})["y"]
        np.testing.assert_allclose(y, expected, atol=1e-6)
    if importlib.util.find_spec("tensorrt_rtx"):
        assert [layer.precision for layer in build(result.path).weighted_layers] == ["int8"] * layers


def test_external_weights_are_read_and_never_overwritten(tmp_path):
    path, table = tmp_path / "m.onnx", tmp_path / "table"
    onnx.save(model(IMAGE, "y = Conv(x, w)", w=W), path, save_as_external_data=True, location="w", size_threshold=0)
    table.write_text(format_clip_ranges({"x": 1.0}))
    for taken in (path, table, tmp_path / "w"):
        with pytest.raises(ConfigError, match="would overwrite"):
            table_to_qdq(path, table, taken)
    result = table_to_qdq(path, table, tmp_path / "elsewhere" / "qdq.onnx")
    y = create_runner(result.path).run({"x": np.ones((2, 4, 5, 5), np.float32)})["y"]
    np.testing.assert_allclose(y[0, :, 0, 0], W.sum((1, 2, 3)), atol=0.03)
    (tmp_path / "w").unlink()
    with pytest.raises(ConfigError, match="Copy its data file"):
        table_to_qdq(path, table, result.path)
