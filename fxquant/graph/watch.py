# ruff: noqa: F401 (Aliases.)
from fxquant.utils.random_state import random_state_kept
