"""The commands that take a model, for one of transformers."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel

import fxquant
from fxquant.analysis.comparison import Comparison
from fxquant.analysis.summary import Summary
from fxquant.cli import commands
from fxquant.cli.data import Examples
from fxquant.cli.memory import check_batch
from fxquant.cli.options import Bench, Plan, Quantize, Verify, refuse
from fxquant.cli.output import Result
from fxquant.cli.pretrained.data import image_inputs, is_arrays, open_examples
from fxquant.cli.pretrained.models import load_model, load_processor
from fxquant.cli.settings import read_config
from fxquant.cli.tasks import settle_task
from fxquant.convert_deploy import DeployResult, convert_deploy, deploy_any_batch
from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.backends.cpu import ONNXRUNTIME
from fxquant.custom_quantizer.preparation import backend_of, backends_in
from fxquant.deploy.file_set import earlier_files
from fxquant.errors import ConfigError
from fxquant.integrations.transformers import export_for_generation, with_decoder_inputs
from fxquant.integrations.transformers.generation import generation_files
from fxquant.integrations.transformers.saving import example_tokens
from fxquant.runtime.releases import release_of
from fxquant.utils.batches import run_batch
from fxquant.utils.files import check_file_name, staged

_CONFIG_OPTIONS = ("config", "weight_bits", "activation_bits", "exclude")
_CHECKPOINT = "{}_checkpoint"


def quantize(options: Quantize) -> Result:
    check_file_name(options.name)
    release_of(options.tensorrt_version)
    config, given = read_config(options, ONNXRUNTIME.name), load_model(options)
    backend, model = _backend(options, given), _in_float(given)
    with_cache = model.can_generate() and backend.name == ONNXRUNTIME.name
    _check_output(options, with_cache)
    processor = load_processor(options, model, required=not is_arrays(options.data))
    examples = open_examples(options.data, options, model, processor, options.calibration + options.evaluation)
    calibration, evaluation = _for_forward(examples, model).split(options.calibration, options.evaluation)
    if options.batch:
        check_batch(model, calibration.inputs(1), options.batch)
    example: Any = calibration.inputs(options.batch or 2)
    evaluation, reading = settle_task(options, model, {}, evaluation, example, commands.try_model(model, example))
    for part in () if model.config.is_encoder_decoder else (calibration, evaluation):  # Those batches take long.
        part.check()
    quantized: Any = fxquant.quantize(model, calibration, backend, config) if given is model else given
    earlier = () if with_cache else (*earlier_files(options.out, options.name), *generation_files(options.out))
    with _checkpoint(options, quantized, processor, example) as checkpoint, staged(options.out, earlier) as folder:
        exported = None if with_cache else _export(options, quantized, model, processor, example, evaluation, folder)
        page = folder / f"{options.name}_report.html"
        summary = fxquant.report(model, quantized, evaluation, page, exported=exported, title=options.model, **reading)
        if model.can_generate() and not model.config.is_encoder_decoder:
            summary = _with_perplexity(summary, model, quantized, evaluation)
        files = [options.out / file.name for file in sorted(folder.iterdir())]
        if with_cache:  # Last, since it replaces the earlier export by itself.
            done = export_for_generation(quantized, example, options.out, tokenizer=processor)
            figures = {**summary.figures, "verified": True}
            summary = replace(summary, figures=figures, notes=(*summary.notes, *done.notes, str(done.decoding)))
            files += done.files
    names = [str(each) for each in (*files, checkpoint)]
    return commands.quantize_result(options, quantized, exported, summary, names, calibration.count * (given is model))


def _backend(options: Quantize | Plan, model: PreTrainedModel) -> Backend:
    """Return the backend of the options, or that of a model which was saved quantized."""
    if not backends_in(model):
        return fxquant.get_backend(options.backend or ONNXRUNTIME.name)
    refuse(options, _CONFIG_OPTIONS, "is not for a model that is quantized already")
    backend = backend_of(model)
    if options.backend and fxquant.get_backend(options.backend).name != backend.name:
        raise ConfigError(f"The model is quantized for {backend.name} already. Leave --backend out.")
    return backend


def _in_float(model: PreTrainedModel) -> PreTrainedModel:
    return fxquant.to_float(model) if backends_in(model) else model


def _check_output(options: Quantize, with_cache: bool) -> None:
    if weights := [*options.out.glob("*.safetensors"), *options.out.glob("pytorch_model*.bin")]:
        raise ConfigError(f"The export has a config.json, which is not that of '{weights[0]}'. Give another --out.")
    if with_cache:
        refuse(options, ("batch", "fp16", "opset", "proof"), "is not for an export with a cache")
        if options.name != Quantize.name:
            raise ConfigError("Generation loops look for files of fixed names. Leave --name out.")


def _for_forward(examples: Examples, model: PreTrainedModel) -> Examples:
    """Return the examples with all that one call of a generating model needs."""

    def collate(items: list[object]) -> dict[str, object]:
        batch: Any = examples.collate(items)
        return {**with_decoder_inputs(model, [batch])[0], "use_cache": False}

    return replace(examples, collate=collate) if model.can_generate() else examples


@contextmanager
def _checkpoint(options: Quantize, quantized: PreTrainedModel, processor: Any, example: object) -> Iterator[Path]:
    """Save the model into a folder of its own, whose files take their places once the block has succeeded."""
    target = options.out / _CHECKPOINT.format(options.name)
    with staged(target) as folder:
        quantized.save_pretrained(folder, **commands.packing(options, example))
        _save_processor(processor, folder)
        yield target


def _save_processor(processor: Any, folder: Path) -> None:
    if processor is not None:  # Several chat templates would go into a folder of their own.
        processor.save_pretrained(
            folder, save_jinja_files=not isinstance(getattr(processor, "chat_template", ""), dict)
        )


def _export(
    options: Quantize,
    quantized: PreTrainedModel,
    model: PreTrainedModel,
    processor: Any,
    example: dict[str, object],
    evaluation: Examples,
    folder: Path,
) -> DeployResult:
    """Export ``forward``, with free lengths if it takes tokens, and put the config and the processor beside it."""
    settings = {key: getattr(options, key) for key in ("fp16", "opset", "tensorrt_version")}
    settings |= {"output_path": folder, "model_name": options.name, "float_model": model}
    if options.proof:
        settings["proof"] = evaluation.batches(options.batch or 2, commands.PROOF_EXAMPLES)
    if model.main_input_name == "input_ids":
        batch = {} if options.batch else {0: "batch"}
        settings["dynamic_axes"] = {
            name: batch | {1: "decoder_length" if name.startswith("decoder_") else "length"}
            for name, x in example.items()
            if isinstance(x, Tensor)
        }
    if options.batch or "dynamic_axes" in settings:
        exported = convert_deploy(quantized, backend_of(quantized), dummy_input=example, **settings)
    else:
        exported = deploy_any_batch(quantized, example, **settings)
    model.config.to_json_file(folder / "config.json")
    _save_processor(processor, folder)
    return exported


@torch.no_grad()
def _with_perplexity(
    summary: Summary, model: PreTrainedModel, quantized: PreTrainedModel, batches: Iterable[Any]
) -> Summary:
    losses, count = [0.0, 0.0], 0
    for batch in batches:
        mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"])) > 0
        scored = mask[:, :-1] & mask[:, 1:]
        count += int(scored.sum())
        for index, each in enumerate((model, quantized)):
            logits = run_batch(each, batch).logits[:, :-1][scored].float()
            losses[index] += torch.nn.functional.cross_entropy(
                logits, batch["input_ids"][:, 1:][scored], reduction="sum"
            ).item()
    exact, rounded = (math.exp(each / count) for each in losses)
    figures = {**summary.figures, "float_perplexity": exact, "quantized_perplexity": rounded}
    note = f"The perplexity is {rounded:.2f}, and {exact:.2f} in float."
    return replace(summary, figures=figures, notes=(*summary.notes, note))


def plan(options: Plan) -> Result:
    config, model = read_config(options, ONNXRUNTIME.name), load_model(options)
    backend, example = _backend(options, model), None
    if backends_in(model):
        return commands.plan_result(model)
    if model.main_input_name == "pixel_values" and not model.config.is_encoder_decoder:
        inputs = image_inputs(load_processor(options, model), options.size, Image.new("RGB", (224, 224)))
        example = {name: x[None] for name, x in inputs.items()}
    else:
        refuse(options, ("size",), "is for a model of images")
        example = example_tokens(model) if model.main_input_name == "input_ids" else None
    if example is not None:  # One run shows the products of untraced code too.
        commands.try_model(model, example)
    return commands.plan_result(commands.prepared_as_for_ptq(model, backend, config, example))


def verify(options: Verify) -> Result:
    _refuse_cache(options.onnx, "verify", "'fxquant quantize' has checked it layer by layer, and by decoding")
    saved = options.checkpoint or options.onnx.with_name(_CHECKPOINT.format(options.onnx.stem))
    file = saved / "model.safetensors" if saved.is_dir() else saved
    return commands.verify_result(replace(options, checkpoint=file), _without_cache(_in_float(load_model(options))))


def bench(options: Bench) -> Result:
    _refuse_cache(options.onnx, "bench", "Time it in the generation loop that will run it")
    model = _without_cache(_in_float(load_model(options)))
    if not options.data:
        refuse(options, ("labels", "task", "confidence", "names", "length"), "needs --data")
        return commands.bench_result(options, model, None, Comparison(model))
    processor = load_processor(options, model, required=not is_arrays(options.data))
    examples = _for_forward(open_examples(options.data, options, model, processor, options.evaluation), model)
    one = (examples := examples.some(options.evaluation)).inputs(1)
    examples, reading = settle_task(options, model, {}, examples, one, commands.try_model(model, one))
    return commands.bench_result(options, model, examples, Comparison(model, **reading))


def _without_cache(model: PreTrainedModel) -> PreTrainedModel:
    model.config.use_cache = False
    return model


def _refuse_cache(onnx: Path, command: str, remedy: str) -> None:
    if onnx.name in generation_files(onnx.parent):
        raise ConfigError(f"'{onnx}' is for a generation loop, which 'fxquant {command}' does not have. {remedy}.")
