"""Puts the state of all quantizers into PEFT's adapter files, from which PEFT loads it like the adapter's own."""

import functools
import importlib.util
import inspect
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fxquant.integrations.transformers.tying import quantizer_prefixes
from fxquant.nn.ranges import quantizers
from fxquant.utils.files import staged
from fxquant.utils.hugging_face import LOADED

_CONFIG, _SAFETENSORS, _PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
# It stands where the name of the float model would, which the Auto classes would load and adapt in silence.
_NO_BASE = "a model that fxquant quantized: make or load that model, and pass it to PeftModel.from_pretrained"


def wrap_peft_save_pretrained() -> None:
    """Wrap the method in PEFT's base class, since PEFT may be put around a model after that was prepared."""
    if importlib.util.find_spec("peft") is None:
        return
    from peft import PeftModel

    own = PeftModel.save_pretrained

    @functools.wraps(own)
    def save_pretrained(self: PeftModel, *args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings():  # PEFT takes the vectors of a quantizer for shards of an adapter's weight.
            warnings.filterwarnings("ignore", r".* have invalid shape: \S*_fake_quant")
            own(self, *args, **kwargs)
        options = inspect.signature(own).bind(self, *args, **kwargs).arguments
        if quantizers(self) and options.get("is_main_process", True):
            for name in options.get("selected_adapters") or self.peft_config:
                folder = Path(options["save_directory"], "" if name == "default" else name)
                safe = options.get("safe_serialization", True)
                add_quantizers(self, self.get_base_model(), folder, kwargs.get("state_dict"), safe=safe)

    PeftModel.save_pretrained = save_pretrained  # type: ignore[method-assign]


def add_quantizers(
    model: nn.Module,
    base: nn.Module,
    folder: Path,
    state: Mapping[str, Tensor] | None,
    prefix: str = "",
    safe: bool = True,
) -> None:
    """Add the quantizers of ``model``, as ``state`` has them if it is given, to the adapter in a folder."""
    paths = quantizer_prefixes(model)
    own = {
        prefix + key: x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, x in (state or model.state_dict()).items()
        if key.startswith(paths)
    }
    config = json.loads((folder / _CONFIG).read_text("utf-8"))
    with staged(folder) as scratch:
        if safe:
            tensors = own | safetensors.torch.load_file(folder / _SAFETENSORS)
            safetensors.torch.save_file(tensors, scratch / _SAFETENSORS, {"format": "pt"})
        else:
            torch.save(own | torch.load(folder / _PICKLE, weights_only=True), scratch / _PICKLE)
        if LOADED not in vars(base):
            config["base_model_name_or_path"] = _NO_BASE
            (scratch / _CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True), "utf-8")
