"""Reconstruction: AdaRound, BRECQ and QDrop."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from fxquant.errors import unknown
from fxquant.nn.switches import Switch
from fxquant.ptq.calibration import Forward
from fxquant.ptq.probes import require_quantizing
from fxquant.ptq.recipe import Recipe
from fxquant.ptq.reconstruction import reconstruct
from fxquant.ptq.resume import Journal
from fxquant.ptq.sample import Sample
from fxquant.utils.autocast import outside_autocast
from fxquant.utils.modules import copy_model, unwrap


@torch.inference_mode(False)
@outside_autocast
def ptq_reconstruction(
    model: nn.Module,
    cali_data: Iterable[Any],
    config: Any = None,
    graph_module_list: Sequence[str] | None = None,
    *,
    forward: Forward | None = None,
    progress: bool = True,
) -> nn.Module:
    """A copy of a calibrated ``model`` whose rounding, biases and scales are fitted block by block, in eval mode.

    Each block starts from the closed-form rounding of ``round_weights``. ``graph_module_list`` limits the work to the
    modules that it names. The keys of ``config``, all optional, are the fields of ``fxquant.ptq.recipe.Recipe``.
    """
    recipe, fitted = Recipe.parse(config), copy_model(unwrap(model)).eval()
    for name in set(graph_module_list or ()) - dict(fitted.named_modules()).keys():
        raise unknown("module", name, dict(fitted.named_modules()))
    Switch(quantize="").apply(fitted)
    reference, journal = copy_model(require_quantizing(fitted)), Journal(fitted, recipe, graph_module_list or ())
    sample = Sample.of(fitted, journal.reading(cali_data, forward), forward, most_bytes=recipe.memory_mib * 2**20 / 4)

    def wanted(layer: str) -> bool:
        listed = not graph_module_list or any(f"{layer}.".startswith(f"{name}.") for name in graph_module_list)
        return listed and not recipe.excludes(layer) and layer not in journal.fitted

    journal.restore()
    reconstruct(fitted, reference, sample, recipe, wanted, journal.record, progress)
    return fitted
