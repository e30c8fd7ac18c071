"""torchvision's detectors, with tiny networks inside."""

from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, mask_rcnn
from torchvision.ops import MultiScaleRoIAlign

from tests.helpers import cbr, lively

SIZES = {"min_size": 32, "max_size": 48}


def backbone():
    network = nn.Sequential(cbr(3, 8, stride=2), cbr(8, 8, stride=2), nn.GroupNorm(2, 8))
    network.out_channels = 8
    return network


class Pyramid(nn.Module):
    out_channels = 8

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = backbone(), cbr(8, 8, stride=2)

    def forward(self, x):
        return {"0": (x := self.fine(x)), "1": self.coarse(x)}


def mask_r_cnn():
    model = detection.MaskRCNN(
        Pyramid(),
        rpn_anchor_generator=anchor_utils.AnchorGenerator(((8,), (16,)), ((1.0,),) * 2),
        rpn_post_nms_top_n_test=12,
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=12, canonical_level=3),
        box_head=faster_rcnn.TwoMLPHead(32, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 3),
        box_detections_per_img=5,
        mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
        mask_head=nn.Conv2d(8, 8, 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(8, 8, 3),
        **SIZES,
    )
    return lively(model)


def retinanet():
    anchors = anchor_utils.AnchorGenerator(((16,),), ((0.5, 1.0),))
    return lively(detection.RetinaNet(backbone(), 3, anchor_generator=anchors, detections_per_img=5, **SIZES))


def ssd():
    boxes = anchor_utils.DefaultBoxGenerator([[2]])
    network = backbone()
    network.out_channels = [8]
    return lively(detection.ssd.SSD(network, boxes, (32, 32), 3, detections_per_img=5))
