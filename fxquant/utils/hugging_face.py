"""What preparing needs to know of Hugging Face's libraries, without importing them."""

import importlib
import warnings

from torch import nn

METHOD = "fxquant"  # The "quant_method" in the config of a quantized model.
INSTALL = "pip install 'fxquant[transformers]'"
LOADED = "_fxquant_is_pretrained"  # The attribute of a model whose ``name_or_path`` gives it back quantized.


def connect_saving(cls: type) -> None:
    """Have ``save_pretrained`` keep quantizers, if ``cls`` is of Hugging Face. That code is loaded by name."""
    if not any(each.__module__.startswith(("transformers.", "peft.")) for each in cls.__mro__):
        return
    if (release := unsupported_release()) is None:
        importlib.import_module("fxquant.integrations.transformers")
    else:
        message = f"With transformers {release}, from_pretrained cannot give a quantized model back."
        warnings.warn(f"{message} Use fxquant.save, or: {INSTALL}", stacklevel=1)


def unsupported_release() -> str | None:
    """Return the release of transformers if the integration does not know its interfaces."""
    release = importlib.import_module("transformers").__version__
    return None if (5, 27) <= tuple(map(int, release.split(".")[:2])) < (6, 0) else release


def holds_experts(module: nn.Module) -> bool:
    """Return whether a module keeps the matrices of all its experts in one parameter, as those of transformers do."""
    return type(module).__name__.endswith("Experts") and any(x.dim() == 3 for x in module.parameters(recurse=False))


def unmarked[M: nn.Module](model: M) -> M:
    """Return a float model, after taking out of it and its configs whatever says that it is quantized."""
    for module in model.modules():
        vars(module).pop(LOADED, None)
        config = getattr(vars(module).get("config"), "__dict__", {})
        if isinstance(mark := config.get("quantization_config"), dict) and mark.get("quant_method") == METHOD:
            del config["quantization_config"]
    return model
