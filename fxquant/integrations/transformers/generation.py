"""Exports a decoder or an encoder-decoder with its cache, as a folder that a generation loop runs."""

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from fxquant.custom_quantizer.backends.cpu import ONNXRUNTIME
from fxquant.custom_quantizer.preparation import backends_in
from fxquant.deploy.export.example import ExampleCall
from fxquant.deploy.export.flat_model import export_copy, plain_modes
from fxquant.deploy.export.size_conditions import Condition
from fxquant.deploy.export.state import with_state
from fxquant.deploy.export.tracing import export_marked
from fxquant.deploy.verification.verify import Verification, verify_call
from fxquant.deploy.writers.graphs import qdq_graph
from fxquant.errors import ConfigError, ExportError, VerificationError
from fxquant.integrations.transformers.decoding import decode, generate, level, open_file
from fxquant.integrations.transformers.genai_config import genai_obstacle, unknown_settings, write_genai_config
from fxquant.integrations.transformers.rehearsal import SAME_DB, Rehearsal
from fxquant.integrations.transformers.steps import STEPS, TOTAL, CausalStep, Step, dynamic_axes, steps_of
from fxquant.runtime.onnx_files import load_model
from fxquant.runtime.shared_weights import save_together
from fxquant.utils.cuda import on_the_cpu
from fxquant.utils.files import staged
from fxquant.utils.logger import logger
from fxquant.utils.modules import unwrap

_FILES_KEY = "fxquant.generation_files"
_OPSET = 23  # It has operators for RMS norm and rotary embeddings.
# What a batch may hold for training or calibration, and generation makes for itself.
_NO_PROMPT = {"labels", "position_ids", "decoder_input_ids", "decoder_attention_mask"}


@dataclass(frozen=True)
class Decoding:
    """How the files did on the ``tokens`` that ``generate`` chose: they chose the ``same`` so often."""

    tokens: int
    same: int
    snr_db: float  # Of the logits, on the worst prompt.

    def __str__(self) -> str:
        return (
            f"Decoding from the files gave {self.same} of the {self.tokens} tokens of generate, "
            f"and its logits at {self.snr_db:.1f} dB or more."
        )


@dataclass(frozen=True)
class GenerationResult:
    """The files written. ``verification`` has the check of each quantized ONNX file, by its name."""

    folder: Path
    files: tuple[Path, ...]
    notes: tuple[str, ...]
    verification: Mapping[str, Verification] = field(default_factory=dict)
    decoding: Decoding | None = None

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        checks = [f"{name}: {each}" for name, each in self.verification.items()]
        lines = [*(f"wrote {file}" for file in self.files), *self.notes, *checks]
        return "\n".join([*lines, str(self.decoding or "Not verified.")])


@dataclass(frozen=True)
class _Traced:
    """A step, the call from which it was exported, and what the trace assumed of the sizes."""

    step: Step
    call: ExampleCall
    assumed: Sequence[Condition]


@on_the_cpu
def export_for_generation(
    model: nn.Module,
    example: Mapping[str, Tensor],
    output_path: str | os.PathLike[str],
    *,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None,
    all_logits: bool = False,
    verify: bool = True,
) -> GenerationResult:
    """Write a decoder or an encoder-decoder, with its cache, for Optimum's and onnxruntime-genai's generation loops.

    ``model`` is quantized for ONNX Runtime, or in float. ``example`` is one batch from its tokenizer or processor, and
    sets no size. ``tokenizer``, or a processor, is saved beside the files. A decoder gives the logits of each row's
    last token, unless ``all_logits`` is set. Unless ``verify`` is False, each file is checked layer by layer, and all
    by decoding beside ``generate``. The files replace those of an earlier export, and a failure leaves these alone.
    """
    model, target = _checked_model(model), Path(output_path)
    _check_arguments(tokenizer, target)
    with plain_modes():
        rehearsal = Rehearsal(model, _checked_example(model, example), all_logits)
        examples = rehearsal.examples()
    graphs, traced = {}, []
    for step in steps_of(model, rehearsal.steps[0].layers, all_logits):
        graphs[step.file], each = _export(step, examples[step.file])
        traced.append(each)

    with staged(target, replacing=generation_files(target)) as folder:
        notes = tuple(_write_configs(folder, model, tokenizer, rehearsal))
        data = f"{traced[0].step.file}_data"  # Optimum downloads a file of this name along with the model.
        names = sorted([*(file.name for file in folder.iterdir()), *graphs, data])
        graphs[traced[0].step.file].metadata_props[_FILES_KEY] = json.dumps(names)
        save_together(graphs, folder, data)
        del graphs
        verification = {x.step.file: _verify_layers(x, folder) for x in traced if verify and backends_in(model)}
        decoding = _verify_decoding(model, rehearsal, folder) if verify else None
    for note in notes:
        logger.warning(note)
    return GenerationResult(target, tuple(target / name for name in names), notes, verification, decoding)


def _checked_model(model: nn.Module) -> PreTrainedModel:
    found = unwrap(model) if isinstance(model, nn.Module) else model
    if not isinstance(found, PreTrainedModel) or not found.can_generate():
        remedy = "Pass its get_base_model()." if hasattr(found, "peft_config") else "Export it with convert_deploy."
        raise ConfigError(f"A {type(found).__name__} is no model of transformers that generates. {remedy}")
    if found.main_input_name != "input_ids" and found.config.model_type != "whisper":
        raise ExportError(
            f"{type(found).__name__} reads {found.main_input_name}, and only text models and Whisper export with a "
            "cache. fxquant.convert_deploy still exports its forward."
        )
    if others := backends_in(found).keys() - {ONNXRUNTIME.name}:
        raise ExportError(
            f"The model was prepared for {min(others)}, and the generation loops run on ONNX Runtime. "
            f"Quantize the float model for {ONNXRUNTIME.name}."
        )
    return found


def _check_arguments(tokenizer: object, folder: Path) -> None:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise ConfigError(f"tokenizer must be a tokenizer or a processor of transformers, not {tokenizer!r}.")
    if weights := [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]:
        raise ConfigError(f"The export would replace the config of the checkpoint '{weights[0]}'. Give another folder.")


def _checked_example(model: PreTrainedModel, example: Mapping[str, Tensor]) -> dict[str, Tensor]:
    name = model.main_input_name
    data = example.get(name) if isinstance(example, Mapping) else None
    if not isinstance(data, Tensor) or data.dim() < 2 or not data.numel():
        raise ConfigError(
            f"The example must be a dict with a batch of {name}, as a tokenizer or a processor gives it with "
            "return_tensors='pt'."
        )
    found = {key: x.cpu() for key, x in example.items() if isinstance(x, Tensor) and key not in _NO_PROMPT}
    if others := found.keys() - {name, "attention_mask"}:
        raise ExportError(f"The example has {min(others)!r}, which generation loops do not pass on. Leave it out.")
    mask = found.get("attention_mask")
    if mask is not None and name == "input_ids" and (mask.shape != data.shape or not mask.any()):
        raise ConfigError("The example's attention_mask must have the shape of input_ids, and show some tokens.")
    return found


def _export(step: Step, example: tuple[Tensor, ...]) -> tuple[ir.Model, _Traced]:
    call = with_state(step, ExampleCall.build(step, None, example, list(step.inputs())))
    if call.state:
        raise ExportError(f"The model keeps {min(call.state)!r} from call to call, which generation loops do not.")
    export = export_marked(
        step,
        call,
        output_names=list(step.outputs()),
        dynamic_axes=dynamic_axes(step),
        default_opset=_OPSET,
        in_float_for=None if backends_in(step) else ONNXRUNTIME,
    )
    graph = qdq_graph(export.marked, ONNXRUNTIME)
    return graph, _Traced(step, call, export.assumed)


def generation_files(folder: Path) -> Iterator[str]:
    """Yield the names of the files that an export into ``folder`` lists as its own."""
    for path in (folder / step.file for step in STEPS):
        try:
            entries = load_model(path, external_weights=False).metadata_props
        except ConfigError:  # There is none, or it is damaged.
            continue
        names = (name for entry in entries if entry.key == _FILES_KEY for name in json.loads(entry.value))
        yield from (name for name in names if Path(name).name == name)


def _write_configs(
    folder: Path,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
    rehearsal: Rehearsal,
) -> Iterator[str]:
    """Write all but the ONNX files, and yield what users must know."""
    if model.dtype != torch.float32:
        yield f"The files compute in float32 and the model in {model.dtype}, so its own text may differ from theirs."
    config = copy.deepcopy(model.config)
    config.dtype = torch.float32
    vars(config).pop("quantization_config", None)  # It describes a checkpoint.
    config.to_json_file(folder / "config.json")
    model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        _write_tokenizer(folder, tokenizer)
    if isinstance(step := rehearsal.steps[0], CausalStep):
        with plain_modes():
            padding = None if rehearsal.takes_right_padding() else "it is wrong for a batch padded on the right"
        if obstacle := padding or genai_obstacle(model, rehearsal.empty):
            yield f"Only Optimum can run this model, and not onnxruntime-genai, since {obstacle}."
        else:
            write_genai_config(folder, step, rehearsal.empty, rehearsal.vocabulary)
            if names := unknown_settings(model):
                yield f"onnxruntime-genai does not follow these settings of the generation config: {', '.join(names)}."


def _write_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase | ProcessorMixin) -> None:
    """Save a tokenizer in words that transformers 4 knows too, since Optimum needs that release."""
    tokenizer.save_pretrained(folder, save_jinja_files=not isinstance(getattr(tokenizer, "chat_template", ""), dict))
    if (path := folder / "tokenizer_config.json").exists():
        settings = json.loads(path.read_text("utf-8"))
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _verify_layers(traced: _Traced, folder: Path) -> Verification:
    found = verify_call(traced.step, folder / traced.step.file, traced.call, traced.assumed)
    levels = {name: each for name, each in found.snr_db.items() if "." not in name}  # Those of the cache say little.
    # The mask's length is the sum of two that are tried.
    return replace(found, snr_db=levels, unchecked=tuple(each for each in found.unchecked if TOTAL not in each))


def _verify_decoding(model: PreTrainedModel, rehearsal: Rehearsal, folder: Path) -> Decoding:
    """Feed the files the tokens that ``generate`` chooses, and raise unless they give its logits."""
    simulated, runs = export_copy(model), {step.file: open_file(folder / step.file) for step in rehearsal.steps}
    same, levels = [], []
    for prompt in rehearsal.prompts:
        with plain_modes():
            tokens, expected, _ = generate(simulated, prompt)
            found = torch.stack(list(decode(runs, prompt, tokens[:, :-1].split(1, 1), rehearsal.empty)), 1)
            levels.append(level(expected, found))
            # A code that flips changes later ones, but by no more than rounding itself does.
            if not (levels[-1] > SAME_DB or levels[-1] > level(rehearsal.logits(prompt, tokens), expected) - 10):
                raise VerificationError(
                    f"Decoding from the files gives the logits of generate at only {levels[-1]:.1f} dB, for a prompt "
                    f"of the shape {list(prompt.tokens.shape)}. No file was written. Please report the fault."
                )
        same += (found.argmax(-1) == tokens).flatten().tolist()
    return Decoding(len(same), sum(same), min(levels))
