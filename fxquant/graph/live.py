# ruff: noqa: F401, I001 (Aliases.)
from fxquant.graph.sync.live_region import LiveRegion
from fxquant.graph.sync.live_region import Link
