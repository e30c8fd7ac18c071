"""The networks whose engines are compared, each with calibration and evaluation inputs as tuples of tensors."""

import math

import torch
import transformers
from torch import nn

from benchmarks import photos
from benchmarks.sentiment import sentences
from tests.networks import UNet

PRETRAINED = {
    "resnet50": "resnet50.a1_in1k",
    "mobilenet_v3": "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "convnext": "convnext_tiny.fb_in1k",
    "deit": "deit_tiny_patch16_224.fb_in1k",
    "swin": "swin_tiny_patch4_window7_224.ms_in1k",
}
NAMES = [*PRETRAINED, "unet", "yolo11n", "bert", "whisper"]


class First(nn.Module):
    """Returns only the first output of a model."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


class Encoder(First):
    def forward(self, x, mask):
        return self.model(x, mask)[0]


def build(name, folder, count):
    """Return the model, `count` examples to calibrate on and as many to evaluate on."""
    torch.manual_seed(0)
    if name == "bert":
        hub = "sentence-transformers/all-MiniLM-L6-v2"
        options = {"padding": "max_length", "truncation": True, "max_length": 64, "return_tensors": "pt"}
        tokens = transformers.AutoTokenizer.from_pretrained(hub)(sentences()[: 2 * count], **options)
        halves = zip(tokens.input_ids.chunk(2), tokens.attention_mask.chunk(2), strict=True)
        return Encoder(transformers.AutoModel.from_pretrained(hub)).eval(), *halves
    if name == "whisper":
        hub = "openai/whisper-tiny"
        sounds = [voice().numpy() for _ in range(2 * count)]
        extractor = transformers.AutoFeatureExtractor.from_pretrained(hub)
        mel = extractor(sounds, sampling_rate=16000, return_tensors="pt").input_features
        return First(transformers.AutoModel.from_pretrained(hub).encoder).eval(), *((x,) for x in mel.chunk(2))
    if name in PRETRAINED:
        model, config = photos.pretrained(PRETRAINED[name])
    else:
        model, config = UNet() if name == "unet" else _yolo(), {"mean": [0.0] * 3, "std": [1.0] * 3}
    calibration, evaluation, _ = photos.load(folder, config, count, count)
    if name not in PRETRAINED:
        torch.optim.swa_utils.update_bn([calibration[:8]], model)
    return model.eval(), (calibration,), (evaluation,)


def _yolo():
    from ultralytics.nn.tasks import DetectionModel

    class Detector(First):
        def forward(self, x):
            return self.model(x) if self.training else super().forward(x)

    return Detector(DetectionModel("yolo11n.yaml", verbose=False))


def voice():
    """Return 30 seconds of syllables, each a gliding pitch with random harmonics."""
    time, orders = torch.arange(4000) / 16000, torch.arange(1, 31)[:, None]
    syllables = []
    for pitch, glide in torch.rand(120, 2):
        phase = 2 * math.pi * (90 + 150 * pitch) * (time + (glide - 0.5) * time**2)
        syllables.append((torch.rand(30, 1) ** 4 / orders * (orders * phase).sin()).sum(0) * torch.hann_window(4000))
    return 0.2 * torch.cat(syllables) + 0.002 * torch.randn(480000)
