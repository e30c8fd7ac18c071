# ruff: noqa: F401 (Aliases.)
from fxquant.graph.tracing.soundness import format1_may_have_traced as is_ambient
from fxquant.graph.tracing.soundness import tracing_as_in_format1 as keeping_answers
