# ruff: noqa: F401 (Aliases.)
from fxquant.graph.sync.channel_factors import drop_broken_factors
