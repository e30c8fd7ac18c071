"""The peers' models for low-bit QAT, set up to quantize the tensors that fxquant's academic backend does.

Those are the input and the weight of each convolution and linear layer. Weights have a scale for each channel and use
all signed codes, inputs have one scale, and the first and the last layer have 8 bits. BN is not folded.

Each function takes a float model, which it changes, a width and calibration batches. It returns the calibrated model.
"""

import torch
from qat_peers import import_modelopt
from torch import nn


def layers(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, nn.Conv2d | nn.Linear)}


def widths(model, bit):
    """The width of each layer, by its name."""
    first, *inner, last = layers(model)
    return {first: 8} | dict.fromkeys(inner, bit) | {last: 8}


@torch.no_grad()
def run(model, batches):
    for x in batches:
        model(x)


def after_relu(model, x):
    """The names of the layers whose input is never negative."""
    names = set()
    hooks = [
        layer.register_forward_pre_hook(lambda _, args, name=name: names.add(name) if args[0].min() >= 0 else None)
        for name, layer in layers(model).items()
    ]
    run(model.eval(), [x])
    for hook in hooks:
        hook.remove()
    return names


def brevitas(model, bit, batches, percentile=99.0):
    """The quantizers of Brevitas's ImageNet examples. Inputs are unsigned after a ReLU.

    Weights' scales follow their maxima. Inputs' scales start at a percentile, by default 99.999, and are learned as
    logarithms.
    """
    from brevitas import nn as qnn
    from brevitas.graph.calibrate import calibration_mode
    from brevitas.inject.enum import RestrictValueType
    from brevitas.quant import Int8ActPerTensorFloat, Int8WeightPerChannelFloat, Uint8ActPerTensorFloat

    unsigned = after_relu(model, batches[0])
    for name, width in widths(model, bit).items():
        old = model.get_submodule(name)
        inputs = Uint8ActPerTensorFloat if name in unsigned else Int8ActPerTensorFloat
        clip = {"high_percentile_q": percentile} if width < 8 else {}
        options = {
            "weight_quant": Int8WeightPerChannelFloat.let(bit_width=width, narrow_range=False),
            "input_quant": inputs.let(bit_width=width, restrict_scaling_type=RestrictValueType.LOG_FP, **clip),
            "bias": old.bias is not None,
            "device": old.weight.device,
        }
        if isinstance(old, nn.Linear):
            new = qnn.QuantLinear(old.in_features, old.out_features, **options)
        else:
            shape = old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding
            new = qnn.QuantConv2d(*shape, groups=old.groups, **options)
        with torch.no_grad():
            for key, value in old.named_parameters():
                getattr(new, key).copy_(value)
        model.set_submodule(name, new)
    with calibration_mode(model.to(batches[0].device).eval()):
        run(model, batches)
    return model.eval()


def torch_ao(model, bit, batches, learned=True):
    """Eager mode, since FX mode also rounds each layer's output. Inputs are asymmetric.

    Scales are learned, starting from a histogram for inputs, or else are the default moving averages of the extremes.
    """
    from torch.ao import quantization as ao
    from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

    for name, width in widths(model, bit).items():
        layer = model.get_submodule(name)
        inputs = {"quant_min": 0, "quant_max": 2**width - 1, "dtype": torch.quint8}
        weights = {"quant_min": -(2 ** (width - 1)), "quant_max": 2 ** (width - 1) - 1, "dtype": torch.qint8}
        weights |= {"observer": ao.MovingAveragePerChannelMinMaxObserver, "qscheme": torch.per_channel_symmetric}
        if learned:
            cls = _LearnableFakeQuantize.with_args(use_grad_scaling=True)
            inputs["observer"], weights["channel_len"] = ao.HistogramObserver, len(layer.weight)
        else:
            cls = ao.FusedMovingAvgObsFakeQuantize
        layer.qconfig = ao.QConfig(activation=nn.Identity, weight=cls.with_args(**weights))
        quantized = ao.get_default_qat_module_mappings()[type(layer)].from_float(layer)
        model.set_submodule(name, nn.Sequential(cls.with_args(**inputs)(), quantized))
    quantizers = [each for each in model.to(batches[0].device).modules() if isinstance(each, ao.FakeQuantizeBase)]
    model.apply(ao.disable_fake_quant)
    run(model.eval(), [torch.cat(batches)])
    for quantizer in quantizers:
        quantizer.enable_param_learning() if learned else quantizer.enable_fake_quant()
    return model


def modelopt(model, bit, batches, mse=True, percentile=99.0):
    """Ranges are fixed after calibration. Inputs are unsigned after a ReLU.

    The weights' have the least squared error, the inputs' are a percentile, and clipped values get no gradient. Or
    else all are the default maxima.
    """
    mtq = import_modelopt()
    unsigned, entries = after_relu(model, batches[0]), [{"quantizer_name": "*", "enable": False}]
    for name, width in widths(model, bit).items():
        common = {"num_bits": width, "pass_through_bwd": not mse}
        entries += [
            {"quantizer_name": f"{name}.weight_quantizer", "cfg": common | {"axis": 0}},
            {"quantizer_name": f"{name}.input_quantizer", "cfg": common | {"axis": None, "unsigned": name in unsigned}},
        ]
    config = {"quant_cfg": entries, "algorithm": "mse" if mse else "max"}
    model = mtq.quantize(model.eval(), config, lambda each: run(each, batches))
    if mse:  # That algorithm searches the weights' ranges only.
        inputs = [layer.input_quantizer for layer in layers(model).values()]
        histograms = {each: mtq.calib.HistogramCalibrator(each.num_bits, None, each.unsigned) for each in inputs}
        hooks = [each.register_forward_pre_hook(lambda q, args: histograms[q].collect(args[0])) for each in inputs]
        for layer in layers(model).values():
            layer.input_quantizer.disable_quant(), layer.weight_quantizer.disable_quant()
        run(model, [torch.cat(batches)])
        for layer, hook in zip(layers(model).values(), hooks, strict=True):
            hook.remove()
            if layer.input_quantizer.num_bits < 8:
                layer.input_quantizer.amax = histograms[layer.input_quantizer].compute_amax(
                    "percentile", percentile=percentile
                )
            layer.input_quantizer.enable_quant(), layer.weight_quantizer.enable_quant()
    return model
