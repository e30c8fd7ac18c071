# ruff: noqa: F401 (Aliases.)
from fxquant.graph.passes.equalization_groups import EqualizationGroup as Stream
from fxquant.graph.passes.equalization_groups import equalization_groups as streams_in
