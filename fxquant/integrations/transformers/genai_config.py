"""The file by which onnxruntime-genai runs a decoder."""

import json
import re
from pathlib import Path

from transformers import PreTrainedModel

from fxquant.integrations.transformers.steps import PAST, PRESENT, CausalStep, Tensors

GENAI_CONFIG = "genai_config.json"
# What both libraries call alike, with the values that transformers takes where a model sets none.
_SEARCH = {
    "do_sample": False,
    "num_beams": 1,
    "top_k": 50,
    "top_p": 1.0,
    "temperature": 1.0,
    "repetition_penalty": 1.0,
    "length_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
}
# What is written elsewhere in the file, is the caller's to set, or has no effect on the choice of a token.
_NO_RULE = re.compile(r"(bos|eos|pad)_token_id|max_(length|new_tokens)|.*cache.*|output_.*|return_.*|_.*|.*_version")


def genai_obstacle(model: PreTrainedModel, empty: Tensors) -> str | None:
    """Return why onnxruntime-genai cannot run a decoder whose cache starts as ``empty``, if it cannot."""
    if len({x.shape for x in empty.values()}) > 1:
        return "its keys and values differ in shape"
    if not getattr(model.config, "max_position_embeddings", None):
        return "its config has no max_position_embeddings"
    return "its generation config has no eos_token_id" if model.generation_config.eos_token_id is None else None


def unknown_settings(model: PreTrainedModel) -> list[str]:
    """Return the rules of the model's generation config that the file does not hold."""
    settings = model.generation_config.to_diff_dict()
    return sorted(
        name for name, value in settings.items() if value and not (name in _SEARCH or _NO_RULE.fullmatch(name))
    )


def write_genai_config(folder: Path, step: CausalStep, empty: Tensors, vocabulary: int) -> None:
    config, settings = step.model.config, step.model.generation_config
    _, heads, _, head_size = next(iter(empty.values())).shape
    ends = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    inputs = {name: name for name in step.inputs() if not name.startswith(PAST)}
    decoder = {
        "filename": step.file,
        "session_options": {"provider_options": []},
        "head_size": head_size,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": heads,
        "num_hidden_layers": step.layers,
        "inputs": inputs | {f"past_{end}_names": f"{PAST}.%d.{end}" for end in ("key", "value")},
        "outputs": {"logits": "logits"} | {f"present_{end}_names": f"{PRESENT}.%d.{end}" for end in ("key", "value")},
    }
    model = {
        "type": "decoder",
        "vocab_size": vocabulary,
        "context_length": config.max_position_embeddings,
        "eos_token_id": ends,
        "pad_token_id": ends[0] if settings.pad_token_id is None else settings.pad_token_id,
        "decoder": decoder,
    }
    model |= {} if settings.bos_token_id is None else {"bos_token_id": settings.bos_token_id}
    search = _SEARCH | {name: value for name in _SEARCH if (value := getattr(settings, name)) is not None}
    search |= {"max_length": config.max_position_embeddings, "past_present_share_buffer": False}
    (folder / GENAI_CONFIG).write_text(json.dumps({"model": model, "search": search}, indent=2) + "\n", "utf-8")
