# ruff: noqa: F401, I001 (Aliases.)
from fxquant.graph.sync.mixins import TracedForward
from fxquant.graph.sync.mixins import TracedModule
from fxquant.graph.sync.mixins import rename_norm_keys
from fxquant.graph.sync.install import install_regions as go_live
from fxquant.graph.sync.install import install
from fxquant.graph.sync.install import live_regions
from fxquant.graph.sync.install import regions_of
