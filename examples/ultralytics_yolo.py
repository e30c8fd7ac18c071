"""A YOLO checkpoint in INT8: after PTQ alone, and after QAT that is interrupted and resumed.

python examples/ultralytics_yolo.py best.pt data.yaml
"""

import argparse
from pathlib import Path

from ultralytics import YOLO

from fxquant.integrations.ultralytics import QatTrainer, quantize

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint")
parser.add_argument("data")
parser.add_argument("--backend", default="tensorrt")
parser.add_argument("--epochs", type=int, default=3, help="2 or more, since the run is interrupted after the first")
parser.add_argument("--calibration", type=int, default=256)
parser.add_argument("--out", type=Path, default=Path("out"))


def interrupt(trainer):
    raise KeyboardInterrupt  # As Ctrl-C would.


def main(args):
    class Trainer(QatTrainer):
        backend, calibration = args.backend, args.calibration

    options = {"data": args.data, "project": args.out.absolute(), "plots": False}
    ptq = quantize(args.checkpoint, args.data, args.backend, out=args.out, name="ptq", calibration=args.calibration)

    model = YOLO(args.checkpoint)
    model.add_callback("on_model_save", interrupt)
    try:
        model.train(epochs=args.epochs, name="qat", trainer=Trainer, **options)
    except KeyboardInterrupt:
        model = YOLO(model.trainer.last)
        model.train(resume=True, trainer=Trainer)
    qat = quantize(model.trainer.best, args.data, out=args.out, name="qat")  # It keeps the trained ranges.

    files = {"float": args.checkpoint, "PTQ": ptq, "QAT": qat}
    scores = {name: YOLO(file).val(rect=False, **options).box.map for name, file in files.items()}
    print(ptq.summary, *(f"{name}: mAP50-95 {100 * score:.1f}" for name, score in scores.items()), sep="\n")


if __name__ == "__main__":
    main(parser.parse_args())
