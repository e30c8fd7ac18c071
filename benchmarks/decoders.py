"""A language model's perplexity on WikiText-2, with 8 and with 4 bits, beside torchao, ModelOpt and AutoRound.

Each tool calibrates on parts of train.txt, and is scored on the start of test.txt in sequences of another length.
With INT4, all have the same blocks, and the same 8 bits for the head and the table. Results are kept in ``--folder``.
"""

import argparse
import copy
import json
import math
import time
from pathlib import Path

import decoding_step
import torch
import transformers
from qat_peers import import_modelopt

import fxquant

SCALE_BITS = 32  # All tools are run in FP32.


def load(args):
    return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False).eval()


def sequences(args, part, tokens, length, spread=False):
    """Return batches of one sequence: from the start of a text, or ``spread`` evenly over it."""
    text, tokenizer = (
        (args.data / f"{part}.txt").read_text("utf-8"),
        transformers.AutoTokenizer.from_pretrained(args.model),
    )
    count, size = (tokens // length, length) if spread else (1, tokens)
    parts = (text[len(text) * index // count :][: 10 * size] for index in range(count))
    ids = [tokenizer(each, return_tensors="pt", verbose=False).input_ids[0, :size] for each in parts]
    return list(torch.cat(ids).reshape(-1, length).split(1))


@torch.no_grad()
def perplexity(model, batches):
    return math.exp(sum(model(x, labels=x).loss.item() for x in batches) / len(batches))


def in_float(model, batches, args):
    return model


def fxquant_w8a8(model, batches, args):
    return fxquant.quantize(model, batches, "ONNXRuntime", progress=False)


def torchao_w8a8(model, batches, args):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(model, Int8DynamicActivationInt8WeightConfig())
    return model


def fxquant_int4(model, batches, args):
    config = fxquant.int4_config("ONNXRuntime", block_size=args.block_size)
    return fxquant.quantize(model, batches, "ONNXRuntime", config, progress=False)


@torch.no_grad()
def with_8_bit_head(model, args):
    """Round the head and the table as fxquant does by default. The peers leave both in float."""
    for weight in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        for block in weight.split(args.block_size, 1):
            scale = block.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            block.copy_((block / scale).round() * scale)
    return model


def torchao_int4(model, batches, args):
    from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerGroup, quantize_

    quantize_(model.base_model, IntxWeightOnlyConfig(torch.int4, PerGroup(args.block_size), MappingType.ASYMMETRIC))
    return with_8_bit_head(model, args)


def modelopt_awq(model, batches, args):
    mtq = import_modelopt()
    config = copy.deepcopy(mtq.INT4_AWQ_CFG)
    config["algorithm"] = {"method": "awq_lite", "alpha_step": args.awq_step}
    for entry in config["quant_cfg"]:
        if "block_sizes" in (entry.get("cfg") or {}):
            entry["cfg"]["block_sizes"][-1] = args.block_size
    model = mtq.quantize(model, config, lambda each: [each.base_model(x) for x in batches])
    return with_8_bit_head(model, args)


def autoround(model, batches, args):
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    data = {"dataset": batches, "nsamples": len(batches), "seqlen": batches[0].shape[1], "batch_size": 1}
    scheme = {"bits": 4, "group_size": args.block_size, "sym": False}
    options = {"iters": args.autoround_steps, "amp": False, "enable_torch_compile": False, "device_map": "cpu"}
    return with_8_bit_head(AutoRound(model, tokenizer, **data, **scheme, **options).quantize()[0].float().eval(), args)


# For each tool: its function, and with INT4 the bits of a block's zero point.
TOOLS = {
    "float": (in_float, None),
    "fxquant-w8a8": (fxquant_w8a8, None),
    "torchao-w8a8": (torchao_w8a8, None),
    "fxquant-int4": (fxquant_int4, 4),
    "torchao-int4": (torchao_int4, 4),
    "modelopt-awq": (modelopt_awq, 0),
    "autoround": (autoround, 4),
}


def bits_per_weight(model, block_size, zero_point_bits):
    """Return the mean over all matrices, with their scales and zero points. A tied table counts once."""
    ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    matrices = [each for each in model.parameters() if each.dim() == 2]
    total = 0
    for matrix in matrices:
        bit, for_block = (8, SCALE_BITS) if matrix in ends else (4, SCALE_BITS + zero_point_bits)
        total += matrix.numel() * bit + len(matrix) * math.ceil(matrix.shape[1] / block_size) * for_block
    return total / sum(each.numel() for each in matrices)


def result_of(tool, args):
    """Return a tool's figures, from the folder if they have been measured with these settings."""
    names = ("model", "tokens", "test_tokens", "block_size", "awq_step", "autoround_steps")
    settings, path = {name: getattr(args, name) for name in names}, args.folder / f"{tool}.json"
    if path.exists() and (kept := json.loads(path.read_text()))["settings"] == settings:
        return kept
    (function, zero_point_bits), model = TOOLS[tool], load(args)
    bits = None if zero_point_bits is None else bits_per_weight(model, args.block_size, zero_point_bits)
    torch.manual_seed(0)
    start = time.process_time()
    model = function(model, sequences(args, "train", args.tokens, 256, spread=True), args)
    result = {"settings": settings, "bits": bits, "seconds": time.process_time() - start}
    if tool.startswith("fxquant"):
        fxquant.save(model, args.folder / f"{tool}.safetensors")
    result["perplexity"] = perplexity(model, sequences(args, "test", args.test_tokens, 512))
    path.write_text(json.dumps(result))
    return result


def time_decoding(args):
    result_of("fxquant-int4", args)
    saved, last = args.folder / "fxquant-int4.safetensors", args.folder / "onnxruntime_1.onnx"
    if not last.exists() or last.stat().st_mtime < saved.stat().st_mtime:
        model, ids = load(args), sequences(args, "test", 8, 8)[0]
        example = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        decoding_step.write_files(model, fxquant.load(model, saved), example, args.folder, args.block_size)
    decoding_step.compare(args.folder, rounds=args.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with WikiText-2's train.txt and test.txt")
    parser.add_argument("--folder", type=Path, default=Path("build/decoders"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tools", nargs="*", default=list(TOOLS)[1:], choices=list(TOOLS)[1:])
    parser.add_argument("--tokens", type=int, default=4096, help="to calibrate on, a multiple of 256")
    parser.add_argument("--test-tokens", type=int, default=4096, help="to score on, a multiple of 512")
    parser.add_argument("--block-size", type=int, default=64)
    parser.add_argument("--awq-step", type=float, default=0.25, help="ModelOpt's own default is 0.1")
    parser.add_argument("--autoround-steps", type=int, default=50, help="AutoRound's own default is 200")
    parser.add_argument("--time", action="store_true", help="time a decoding step with INT4 instead, on ONNX Runtime")
    parser.add_argument("--rounds", type=int, default=100, help="of the timing")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.time:
        time_decoding(args)
        return
    exact = result_of("float", args)["perplexity"]
    print(f"float: perplexity {exact:.3f}", flush=True)
    for tool in args.tools:
        found = result_of(tool, args)
        size = f", {found['bits']:.2f} bits for each weight" if found["bits"] else ""
        added = 100 * (found["perplexity"] / exact - 1)
        print(f"{tool}: {found['perplexity']:.3f} ({added:+.1f} %){size}, {found['seconds']:.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
