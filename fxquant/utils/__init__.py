"""Helpers. MQBench's two copying functions are plain deep copies here."""

import copy

deepcopy_graphmodule = deepcopy_mixedmodule = copy.deepcopy
