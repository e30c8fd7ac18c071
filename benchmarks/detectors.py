"""A detector at W8A8 beside its peers: signal to noise, mAP and latency, all of the exported files.

python benchmarks/detectors.py COCO WORK --model file.py:factory --size 320
python benchmarks/detectors.py COCO WORK --model detr --size 224 --backends tensorrt

COCO has images/train2017, images/val2017 and labels/val2017, as for YOLO. The factory returns a model of Ultralytics.
Files that WORK already holds are used again.
"""

import argparse
import re
import time
import warnings
from pathlib import Path

import onnx
import ptq_peers
import torch
from torchvision.ops import box_convert, box_iou

import fxquant
from fxquant.analysis.comparison import Comparison
from fxquant.cli.annotations import open_annotations
from fxquant.cli.data import image_examples
from fxquant.cli.images import Preprocessing
from fxquant.cli.models import load_model
from fxquant.cli.options import ImageOptions
from fxquant.runtime.timing import median_times
from fxquant.utils.metrics import Agreement
from fxquant.utils.trees import float_tensors

RUNTIMES = {"tensorrt": "onnxruntime", "onnxruntime": "onnxruntime", "openvino": "openvino"}
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def detector(args):
    """Return the model, its preprocessing, its class names and the path of its head."""
    settings = {"input_size": (3, args.size, args.size)}
    if args.model == "detr":
        import transformers

        model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
        return model, settings | IMAGENET, model.config.id2label, ["class_labels_classifier", "bbox_predictor"]
    from fxquant.integrations.ultralytics.modules import traceable

    model = load_model(args.model, None, None)[0]
    head = f"model.{len(model.model) - 1}"
    return model if args.untraced else traceable(model), settings | {"letterbox": True}, model.names, [head]


def parts(outputs):
    """Return the scores and the boxes."""
    first, *others = float_tensors(outputs)
    return (first.softmax(-1)[..., :-1], others[0]) if others else (first[:, 4:], first[:, :4])


def write_ours(tool, model, images, backend, path):
    if tool == "quantize":
        start = time.perf_counter()
        quantized = fxquant.quantize(model, images.split(8), backend, progress=False)
        print(f"quantize for {backend} took {time.perf_counter() - start:.0f} s: {fxquant.get_accuracy(quantized)}")
    else:
        quantized = fxquant.calibrate(fxquant.prepare_by_platform(model, backend), images.split(8), progress=False)
    options = {"dummy_input": images[:1], "output_path": path.parent, "model_name": path.stem, "fp16": False}
    fxquant.convert_deploy(quantized, backend, **options)


def write_nncf(source, path, images, head, transformer):
    """Quantize with NNCF's defaults, but leave out the head's nodes, which are named by the modules that made them."""
    inside = re.compile("|".join(f"'{re.escape(each)}['.]" for each in head))
    nodes = onnx.load(source).graph.node
    ignored = [x.name for x in nodes if inside.search(" ".join(each.value for each in x.metadata_props))]
    assert ignored
    ptq_peers.nncf(source, path, images, transformer, ignored)


def running(path, runtime, **options):
    runner = fxquant.create_runner(path, runtime, threads=torch.get_num_threads(), **options)

    def run(x):
        rows = [list(runner.run({runner.input_names[0]: each.numpy()}).values()) for each in x.split(1)]
        return [torch.cat([torch.from_numpy(row) for row in each]) for each in zip(*rows, strict=True)]

    return run


def overlaps(exact, given):
    """Return for each box of a DETR with a score above 0.9 its best IoU with one of that class above 0.5."""

    def detections(scores, boxes, threshold):
        scores, classes = scores.max(-1)
        return classes[scores > threshold], box_convert(boxes[scores > threshold], "cxcywh", "xyxy")

    found = []
    for tensors in zip(*parts(exact), *parts(given), strict=True):
        (classes, boxes), own = detections(*tensors[:2], 0.9), detections(*tensors[2:], 0.5)
        found += [max(row.tolist(), default=0) for row in box_iou(boxes, own[1]) * (classes[:, None] == own[0])]
    return found


@torch.no_grad()
def row(run, model, batches, exact):
    comparison, scores, boxes, ious = Comparison(model), Agreement(), Agreement(), []
    for batch, wanted in zip(batches, exact, strict=True):
        comparison.add(batch, wanted, given := run(batch[0]))
        for total, *pair in zip((scores, boxes), parts(wanted), parts(given), strict=True):
            total.add(*pair)
        ious += overlaps(wanted, given) if hasattr(wanted, "pred_boxes") else []
    found = comparison.figures()
    figures = scores.snr, boxes.snr, 100 - found["map_vs_float"], found["kept_boxes"], found["quantized_map"]
    strict = f" | {sum(each >= 0.75 for each in ious)} of {len(ious)} boxes at IoU 0.75" * bool(ious)
    return " | ".join(f"{each:.1f}" for each in figures) + f" of {found['float_map']:.1f}{strict}"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("coco", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--calibration", type=int, default=128)
    parser.add_argument("--backends", nargs="+", default=list(RUNTIMES), choices=RUNTIMES)
    parser.add_argument("--tools", nargs="+", default=["quantize", "calibrate", "NNCF", "ModelOpt"])
    parser.add_argument("--untraced", action="store_true", help="keep Ultralytics' own forwards, which stay Python")
    parser.add_argument("--only", choices=["accuracy", "latency"])
    return parser.parse_args()


def main():
    args = parse_arguments()
    warnings.simplefilter("ignore")
    args.work.mkdir(parents=True, exist_ok=True)
    model, settings, names, head = detector(args)
    prepare = Preprocessing.choose(settings, ImageOptions())
    train, val = (sorted((args.coco / "images" / each).iterdir()) for each in ("train2017", "val2017"))
    images = image_examples(train, prepare).inputs(args.calibration)
    if not (source := args.work / "float.onnx").exists():
        torch.onnx.export(model, (images[:1],), source, input_names=["x"], external_data=False, verbose=False)
    if args.only != "latency":
        batches = list(image_examples(val, prepare, open_annotations(args.coco / "labels/val2017", val, names, None)))
        with torch.no_grad():
            exact = [model(batch[0]) for batch in batches]
    print("Scores and boxes in dB, mAP50-95 lost against float's boxes, per cent of them kept, labelled mAP50-95")
    for backend in args.backends:
        runtime, files = RUNTIMES[backend], {"float": source}
        for tool in (each for each in args.tools if each != ("NNCF" if backend == "tensorrt" else "ModelOpt")):
            if tool == "ModelOpt":  # Its own simulation.
                run = ptq_peers.modelopt(model, images, head)
            else:
                path = files[tool] = args.work / ("NNCF.onnx" if tool == "NNCF" else f"{tool}_{backend}.onnx")
                if not path.exists() and tool == "NNCF":
                    write_nncf(source, path, images, head, args.model == "detr")
                elif not path.exists():
                    write_ours(tool, model, images, backend, path)
                run = running(path, runtime)
            if args.only != "latency":
                print(f"| {backend} | {tool} | {row(run, model, batches, exact)} |", flush=True)
        if runtime == backend and args.only != "accuracy":  # Without "exact", NNCF's file runs as it would by itself.
            options = {"threads": torch.get_num_threads()} | ({"exact": False} if runtime == "openvino" else {})
            runners = {tool: fxquant.create_runner(path, runtime, **options) for tool, path in files.items()}
            times = median_times({tool: (x, {x.input_names[0]: images[:1].numpy()}) for tool, x in runners.items()})
            ratios = ", ".join(f"{tool} {seconds / times['float']:.2f}" for tool, seconds in times.items())
            print(f"Time on {runtime} over float's {1000 * times['float']:.1f} ms: {ratios}", flush=True)


if __name__ == "__main__":
    main()
