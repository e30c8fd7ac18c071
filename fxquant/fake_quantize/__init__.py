"""Fake quantizers: ways to round to a grid and still train."""

from fxquant.fake_quantize.adaround import AdaRoundFakeQuantize
from fxquant.fake_quantize.base import FakeQuantize
from fxquant.fake_quantize.blocks import BlockFakeQuantize
from fxquant.fake_quantize.dorefa import DoReFaFakeQuantize
from fxquant.fake_quantize.dsq import DSQFakeQuantize
from fxquant.fake_quantize.fixed import FixedFakeQuantize
from fxquant.fake_quantize.headroom import HeadroomFakeQuantize
from fxquant.fake_quantize.learnable import LearnableFakeQuantize
from fxquant.fake_quantize.lsq_plus import LSQPlusFakeQuantize
from fxquant.fake_quantize.nnie import NNIEFakeQuantize
from fxquant.fake_quantize.pact import PACTFakeQuantize
from fxquant.fake_quantize.qdrop import QDropFakeQuantize
from fxquant.fake_quantize.tqt import TqtFakeQuantize
from fxquant.fake_quantize.tracking import TrackingFakeQuantize

__all__ = [
    "AdaRoundFakeQuantize",
    "BlockFakeQuantize",
    "DSQFakeQuantize",
    "DoReFaFakeQuantize",
    "FakeQuantize",
    "FixedFakeQuantize",
    "HeadroomFakeQuantize",
    "LSQPlusFakeQuantize",
    "LearnableFakeQuantize",
    "NNIEFakeQuantize",
    "PACTFakeQuantize",
    "QDropFakeQuantize",
    "TqtFakeQuantize",
    "TrackingFakeQuantize",
]
