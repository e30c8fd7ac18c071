"""Transformer encoders on ONNX Runtime: `quantize` with no config, beside the runtime's per-channel quantize_dynamic.

python -m benchmarks.encoders WIKITEXT PHOTOS WORK

WIKITEXT is a folder with WikiText-2's train.txt and test.txt. The files stay in WORK and are used again. Errors are
those of the first output, without padding, on other inputs and lengths than the calibration's. The peer's error is
measured with exact products, since on a CPU without VNNI its own would saturate. Times are of plain sessions.
"""

import argparse
import collections
import functools
import statistics
import time
from pathlib import Path

import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

import fxquant
from benchmarks import engine_networks, photos

MODELS = {
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
    "BERT-NER": ("dslim/bert-base-NER", transformers.AutoModelForTokenClassification),
    "DistilBERT": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification,
    ),
    "DINOv2": ("facebook/dinov2-small", transformers.AutoModel),
    "Whisper": ("openai/whisper-tiny", transformers.AutoModel),
    "E5": ("intfloat/e5-small-v2", transformers.AutoModel),
    "T5": ("google-t5/t5-small", transformers.T5EncoderModel),
}
SHAPES = [(1, 16), (16, 64), (2, 512)]
# The opset of each peer's float export, and its options. At 23 torch writes the Attention operator, which is faster,
# but which quantize_dynamic takes for another one unless it is told what to quantize.
PEERS = {"peer": (20, {}), "peer-23": (23, {"op_types_to_quantize": ["MatMul", "Gather"]})}


def text_data(name, args):
    """Return batches to calibrate on, to score on and to time, and the dynamic axes."""
    tokenize = functools.partial(
        transformers.AutoTokenizer.from_pretrained(name), padding=True, truncation=True, return_tensors="pt"
    )

    def batches(file, count, size, longest):
        lines = (args.wikitext / file).read_text(encoding="utf-8").replace("<unk>", "").splitlines()
        lines = [line for line in lines if len(line) > 100][::9]
        words = [line.split()[: longest * (1 + index % 4) // 4] for index, line in enumerate(lines[: count * size])]
        parts = (words[start : start + size] for start in range(0, len(words), size))
        return [dict(tokenize([" ".join(each) for each in part], max_length=512)) for part in parts]

    calibration = batches("train.txt", 8, 16, 40)
    scoring = batches("test.txt", 16, 1, 16) + batches("test.txt", 3, 16, 80) + batches("test.txt", 2, 2, 400)
    ids = torch.cat([each["input_ids"][each["attention_mask"] == 1] for each in scoring])
    timed = [
        {key: torch.full((rows, length), int(key == "attention_mask")) for key in calibration[0]}
        | {"input_ids": ids[: rows * length].reshape(rows, length)}
        for rows, length in SHAPES
    ]
    return calibration, scoring, timed, {key: {0: "batch", 1: "length"} for key in calibration[0]}


def image_data(name, args):
    config = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    calibration, scoring, _ = photos.load(args.photos, config, 32, 16)
    parts = calibration.split(8), scoring.split(4), (scoring[:1], scoring[:4])
    return *([{"pixel_values": x} for x in each] for each in parts), {"pixel_values": {0: "batch"}}


def speech_data(name, args):
    torch.manual_seed(0)
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    clips = [extract(engine_networks.voice().numpy(), sampling_rate=16000, return_tensors="pt") for _ in range(8)]
    batches = [{"input_features": each.input_features} for each in clips]
    return batches[:5], batches[5:], batches[-1:], {"input_features": {0: "batch"}}


def write_files(model, calibration, axes, folder):
    example = {key: torch.cat([x, x])[:2] for key, x in calibration[0].items()}
    for peer, (opset, selection) in PEERS.items():
        if not (folder / f"{peer}.onnx").exists():
            options = {"dynamic_shapes": axes, "opset_version": opset, "verbose": False}
            graph = torch.onnx.export(model, (), kwargs=example, **options).model_proto
            del graph.graph.value_info[:]  # The peer's shape inference stumbles over torch's.
            onnx.save(graph, folder / f"float-{opset}.onnx")
            quantize_dynamic(folder / f"float-{opset}.onnx", folder / f"{peer}.onnx", per_channel=True, **selection)
    if not (folder / "ours.onnx").exists():
        start = time.perf_counter()
        quantized = fxquant.quantize(model, calibration, "ONNXRuntime", progress=False)
        inputs = collections.Counter(str(x.activation.scheme) for x in fxquant.get_plan(quantized).ops if x.activation)
        print(f"quantize took {time.perf_counter() - start:.0f} s: {dict(inputs)}", fxquant.get_accuracy(quantized))
        options = {"output_path": folder, "model_name": "ours", "dynamic_axes": axes}
        fxquant.convert_deploy(quantized, "ONNXRuntime", dummy_input=example, **options)


def bare_size(path):
    """Return the size of a file without the notes that torch's exporter leaves on each node."""
    model = onnx.load(path)
    for node in model.graph.node:
        del node.metadata_props[:]
    return model.ByteSize()


def arrays(batch):
    return {key: x.numpy() for key, x in batch.items()}


def first_outputs(path, batches):
    """Return the first output for all batches as one vector, without the padding."""
    runner, found = fxquant.create_runner(path, threads=torch.get_num_threads()), []
    for batch in batches:
        y = torch.from_numpy(runner.run(arrays(batch))[runner.output_names[0]])
        found.append(y[batch["attention_mask"] == 1] if y.dim() == 3 and "attention_mask" in batch else y)
    return torch.cat([each.flatten() for each in found])


def median_times(paths, batches, threads):
    """Yield the files' times for each batch. They take turns."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    sessions = {tool: onnxruntime.InferenceSession(path, options) for tool, path in paths.items()}
    for feed in map(arrays, batches):
        times, end = collections.defaultdict(list), time.perf_counter() + 3
        while len(times["ours"]) < 4 or time.perf_counter() < end:
            for tool, session in sessions.items():
                start = time.perf_counter()
                session.run(None, feed)
                times[tool].append(time.perf_counter() - start)
        yield {tool: statistics.median(each[1:]) for tool, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("wikitext", "photos", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--skip", nargs="+", default=[], choices=["errors", "times"])
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    for label in args.models:
        name, cls = MODELS[label]
        attention = "eager" if label == "T5" else None  # torch cannot export T5's other one in float.
        model = cls.from_pretrained(name, attn_implementation=attention).eval()
        model = model.encoder if label == "Whisper" else model
        calibration, scoring, timed, axes = {"DINOv2": image_data, "Whisper": speech_data}.get(label, text_data)(
            name, args
        )
        (folder := args.work / label).mkdir(parents=True, exist_ok=True)
        write_files(model, calibration, axes, folder)
        paths = {tool: folder / f"{tool}.onnx" for tool in ("ours", *PEERS, "float-23")}
        size = paths["ours"].stat().st_size
        print(f"{label}: {size / 1e6:.1f} MB, {size / bare_size(paths['peer']):.3f} of the peer's")
        if "errors" not in args.skip:
            exact = first_outputs(paths["float-23"], scoring)
            ours, peer = (photos.snr(exact, first_outputs(paths[tool], scoring)) for tool in ("ours", "peer"))
            print(f"{label}: {ours:.1f} dB, and the peer {peer:.1f}", flush=True)
        if "times" in args.skip:
            continue
        for batch, times in zip(timed, median_times(paths, timed, args.threads), strict=True):
            ratios = ", ".join(f"{tool} {times['ours'] / each:.2f}" for tool, each in times.items() if tool != "ours")
            shape = list(next(iter(batch.values())).shape)
            print(f"{label} at {shape}: {1000 * times['ours']:.1f} ms; over {ratios}", flush=True)


if __name__ == "__main__":
    main()
