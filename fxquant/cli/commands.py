"""The commands that take a model."""

import dataclasses
import inspect
import shlex
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn

import fxquant
from fxquant.analysis.comparison import Comparison
from fxquant.analysis.deployment import Deployment
from fxquant.analysis.summary import Summary
from fxquant.api.quantize import with_ptq_defaults
from fxquant.api.stored_weights import with_stored_weights
from fxquant.cli.data import open_data
from fxquant.cli.images import Preprocessing
from fxquant.cli.memory import check_batch
from fxquant.cli.models import explained, load_model
from fxquant.cli.options import Bench, ImageOptions, Plan, Quantize, Verify
from fxquant.cli.output import Result
from fxquant.cli.settings import read_config
from fxquant.cli.tasks import settle_task
from fxquant.convert_deploy import DeployResult, convert_deploy, deploy_any_batch
from fxquant.custom_quantizer import Backend
from fxquant.deploy.export.interface import example_inputs_of
from fxquant.deploy.file_set import earlier_files
from fxquant.errors import ConfigError
from fxquant.prepare_by_platform import prepare_by_platform
from fxquant.runtime.releases import release_of
from fxquant.utils.batches import run_batch
from fxquant.utils.files import check_file_name, staged
from fxquant.utils.progress import with_progress

PROOF_EXAMPLES = 6  # Besides those of the example.


class _Examples(Protocol):
    @property
    def count(self) -> int: ...

    def inputs(self, count: int) -> object: ...

    def __iter__(self) -> Iterator[object]: ...


def try_model(model: nn.Module, batch: object) -> object:
    with explained("The model fails on the data", "Check --size, and the layout of arrays."), torch.no_grad():
        return run_batch(model, batch)


def quantize(options: Quantize) -> Result:
    backend, config = fxquant.get_backend(options.backend or "tensorrt"), read_config(options)
    check_file_name(options.name)
    release_of(options.tensorrt_version)
    model, defaults = load_model(options.model, options.weights, options.classes)
    examples = open_data(options.data, options, model, defaults)
    calibration, evaluation = examples.split(options.calibration, options.evaluation)
    if options.batch:
        check_batch(model, calibration.inputs(1), options.batch)
    example = calibration.inputs(options.batch or 2)
    evaluation, reading = settle_task(options, model, defaults, evaluation, example, try_model(model, example))
    for part in (calibration, evaluation):
        part.check()
    with staged(options.out, replacing=earlier_files(options.out, options.name)) as folder:
        quantized = fxquant.quantize(model, calibration, backend, config)
        settings = {key: getattr(options, key) for key in ("fp16", "opset", "tensorrt_version")}
        if options.proof:
            settings["proof"] = evaluation.batches(options.batch or 2, PROOF_EXAMPLES)
        settings |= {"output_path": folder, "model_name": options.name, "float_model": model}
        if options.batch:
            exported = convert_deploy(quantized, backend, dummy_input=example, **settings)
        else:
            exported = deploy_any_batch(quantized, example, **settings)
        fxquant.save(quantized, folder / f"{options.name}.safetensors", **packing(options, example))
        page = folder / f"{options.name}_report.html"
        summary = fxquant.report(model, quantized, evaluation, page, exported=exported, title=options.model, **reading)
        files = [str(options.out / file.name) for file in sorted(folder.iterdir())]
    return quantize_result(options, quantized, exported, summary, files, calibration.count)


def packing(options: Quantize, example: object) -> dict[str, Any]:
    """Return the arguments that save a checkpoint as the options ask."""
    return {"packed": True, "example_inputs": example} if options.packed else {}


def quantize_result(
    options: Quantize,
    quantized: nn.Module,
    exported: DeployResult | None,
    summary: Summary,
    files: list[str],
    calibrated: int,
) -> Result:
    routes = exported.commands if exported else {}
    commands = [f"Build the {route} route in that folder: {line}" for route, line in routes.items()]
    if exported and options.proof:
        commands.append(f"Copy that folder to the device, and run: fxquant prove {shlex.quote(exported.onnx.name)}")
    text = [f"{summary.heading()} that were not used for calibration", *str(summary).split("\n")[1:], ""]
    data = {**summary.figures, "calibration_examples": calibrated, "files": files, "commands": routes}
    data |= {"accuracy": fxquant.get_accuracy(quantized), "notes": summary.notes}
    return Result("\n".join([*text, *(f"Wrote {file}" for file in files), *commands]), data)


def plan(options: Plan) -> Result:
    backend, config = fxquant.get_backend(options.backend or "tensorrt"), read_config(options)
    model, defaults = load_model(options.model, options.weights, options.classes, pretrained=False)
    example = None
    if options.size or defaults:  # One run shows the products of untraced code too.
        try_model(
            model, example := torch.zeros(1, *Preprocessing.choose(defaults, ImageOptions(size=options.size)).shape)
        )
    return plan_result(prepared_as_for_ptq(model, backend, config, example))


def prepared_as_for_ptq(model: nn.Module, backend: Backend, config: dict[str, Any], example: object) -> nn.Module:
    """Return the model as ``quantize`` prepares it, before that has measured anything."""
    settings = with_stored_weights(with_ptq_defaults(config), model, backend)
    return prepare_by_platform(model, backend, settings, example_inputs=example)


def plan_result(prepared: nn.Module) -> Result:
    found = fxquant.get_plan(prepared)
    layers = [
        {"name": op.name, "kind": op.kind and op.kind.value, "float_because": op.reason}
        | {role: each and str(each.scheme) for role, each in (("weight", op.weight), ("input", op.activation))}
        for op in found.ops
    ]
    untraced = [dataclasses.asdict(each) for each in found.untraced]
    return Result(str(found), {"backend": found.backend, "layers": layers, "untraced": untraced})


def verify(options: Verify) -> Result:
    model, _ = load_model(options.model, None, options.classes, pretrained=False)
    return verify_result(options, model)


def verify_result(options: Verify, model: nn.Module) -> Result:
    quantized = fxquant.load(model, options.checkpoint or options.onnx.with_suffix(".safetensors"))
    outcome = fxquant.verify(quantized, options.onnx)
    return Result("\n".join([str(outcome), *outcome.notes]), dataclasses.asdict(outcome))


def bench(options: Bench) -> Result:
    if not options.data and (given := [x for x in ("labels", "task", "confidence", "names") if getattr(options, x)]):
        raise ConfigError(f"--{given[0]} needs --data.")
    model, defaults = load_model(options.model, options.weights, options.classes, pretrained=bool(options.data))
    if not options.data:
        return bench_result(options, model, None, Comparison(model))
    examples = open_data(options.data, options, model, defaults).some(options.evaluation)
    examples, reading = settle_task(
        options, model, defaults, examples, one := examples.inputs(1), try_model(model, one)
    )
    return bench_result(options, model, examples, Comparison(model, **reading))


def bench_result(options: Bench, model: nn.Module, examples: _Examples | None, comparison: Comparison) -> Result:
    deployed = Deployment(model, options.onnx, options.runtime)
    figures: dict[str, Any] = {"runtime": options.runtime}
    notes = deployed.notes
    if examples is not None:
        check_batch(model, example := examples.inputs(1), options.batch)
        for batch in with_progress(examples, "Comparing with float"):
            with torch.no_grad():
                comparison.add(batch, exact := run_batch(model, batch), deployed(batch, exact))
        figures |= comparison.figures() | {"examples": examples.count}
        notes = [*comparison.notes(), *notes]
    else:
        inputs = example_inputs_of(options.onnx)
        is_named = inputs.keys() <= inspect.signature(model.forward).parameters.keys()
        try_model(model, example := inputs if is_named else tuple(inputs.values()))
        check_batch(model, deployed.example(example, 1), options.batch)
    figures |= deployed.timings(example, options.batch)
    kernels = [layer for layer in deployed.runner.layers() if layer.weighted]
    figures |= {"int8_layers": sum(layer.precision == "int8" for layer in kernels), "layers": len(kernels)}
    note = f"{figures['int8_layers']} of {len(kernels)} convolutions and matrix products ran in INT8."
    return Result(str(Summary(options.model, figures, (*notes, note))), figures | {"notes": notes})
