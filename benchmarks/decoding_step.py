"""The time of one decoding step, and the size of the files, beside ONNX Runtime's own MatMulNBits quantizer.

``decoders.py --time`` runs this. Both sides come from one export, and run in plain sessions that take turns. The peer
is given its best case: its tied head is made a constant, so that it gets 4 bits, and its table gets 4 bits too.
"""

import statistics
import time

import numpy as np
import onnx
import onnx_ir as ir
import torch

from fxquant.integrations.transformers.generation import export_for_generation
from fxquant.runtime import load_runtime
from fxquant.runtime.onnx_files import model_files, open_model, save_model
from fxquant.runtime.operators import weight_array

LEVELS = (4, 1)  # In integers, and in float.


def write_files(model, quantized, example, folder, block_size):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    export_for_generation(quantized, example, folder / "fxquant", verify=False)
    export_for_generation(model, example, folder / "float", verify=False)
    for level in LEVELS:
        ours = open_model(folder / "fxquant" / "model.onnx")
        for node in ours.graph:  # At level 1, this is the file of int4_config(weight_only=True).
            if node.op_type == "MatMulNBits" and node.attributes.get_int("bits") == 4:
                node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", level)
        save_model(ours, folder / f"fxquant_{level}.onnx", inline_bytes=1)

        options = {"block_size": block_size, "accuracy_level": level, "op_types_to_quantize": ("MatMul", "Gather")}
        proto = with_constant_weights(folder / "float" / "model.onnx")
        tables = {each.name for each in proto.graph.initializer if list(each.dims[:1]) == [model.config.vocab_size]}
        others = [node.name for node in proto.graph.node if node.op_type == "Gather" and node.input[0] not in tables]
        peer = MatMulNBitsQuantizer(proto, nodes_to_exclude=others, **options)
        peer.process()
        save_model(ir.from_proto(peer.model.model), folder / f"onnxruntime_{level}.onnx", inline_bytes=1)


def with_constant_weights(path):
    model = ir.from_proto(onnx.load(path))
    for node in (each for each in model.graph if each.op_type == "MatMul"):
        if not node.inputs[1].is_initializer() and (array := weight_array(node.inputs[1])) is not None:
            weight = ir.val(f"{node.name}.weight", const_value=ir.tensor(np.ascontiguousarray(array)))
            model.graph.register_initializer(weight)
            node.replace_input_with(1, weight)
    ir.passes.common.RemoveUnusedNodesPass()(model)
    return ir.to_proto(model)


def step_of(path, past):
    """Return a function that decodes one token after ``past`` others."""
    runtime = load_runtime("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(path, options)
    feed = {"input_ids": np.array([[100]]), "attention_mask": np.ones((1, past + 1), np.int64)}
    feed["position_ids"] = np.array([[past]])
    for each in session.get_inputs():
        if each.name not in feed:
            shape = 1, each.shape[1], past, each.shape[3]
            feed[each.name] = np.random.default_rng(0).standard_normal(shape, np.float32)
    feed = {each.name: feed[each.name] for each in session.get_inputs()}
    return lambda: session.run(None, feed)


def compare(folder, past=128, rounds=100):
    for level in LEVELS:
        paths = [folder / f"{tool}_{level}.onnx" for tool in ("fxquant", "onnxruntime")]
        steps, times = [step_of(path, past) for path in paths], ([], [])
        for _ in range(rounds):
            for step, own in zip(steps, times, strict=True):
                step()  # The other session's threads may still be spinning.
                start = time.perf_counter()
                step()
                own.append(time.perf_counter() - start)
        ours, theirs = (1000 * statistics.median(each) for each in times)
        size, other = (sum(file.stat().st_size for file in model_files(path)) / 2**20 for path in paths)
        print(
            f"accuracy level {level}: {ours:.1f} ms against {theirs:.1f} ({ours / theirs:.2f}), "
            f"{size:.1f} MiB against {other:.1f} ({size / other:.2f})",
            flush=True,
        )
