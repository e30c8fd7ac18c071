"""The peers' models for 8-bit QAT, each with its own defaults."""

import os
import sys

import torch


def torch_ao(model, x):
    from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

    return quantize_fx.prepare_qat_fx(model, get_default_qat_qconfig_mapping("x86"), (x,))


def import_modelopt():
    vars(torch.jit).setdefault("script", lambda function: function)  # ModelOpt 0.49 needs it, and torch 2.16 has none.
    import modelopt.torch.quantization as mtq

    return mtq


def modelopt(model, x):
    mtq = import_modelopt()
    return mtq.quantize(model, mtq.INT8_DEFAULT_CFG, lambda each: each(x))


def torchao(model, x):
    from torchao.quantization.pt2e import allow_exported_model_train_eval
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    for block in list(model.modules()):  # Its quantizer fails on a ReLU module that is called twice.
        if hasattr(block, "relu"):
            del block.relu
            block.relu = torch.nn.functional.relu
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    return allow_exported_model_train_eval(prepare_qat_pt2e(torch.export.export(model, (x,)).module(), quantizer))


def nncf(model, x):
    os.environ["NNCF_CI"], sys.modules["openvino_telemetry"] = "1", None  # No telemetry.
    import nncf

    return nncf.quantize(model.eval(), nncf.Dataset([x]), subset_size=1)


def brevitas(model, x):
    from brevitas.graph.quantize import layerwise_quantize

    return layerwise_quantize(model).to(x.device)


def set_mode(model, training):
    """Evaluation is with observers off."""
    model.train(training)
    for module in model.modules():
        if not training and hasattr(module, "disable_observer"):
            module.disable_observer()


PEERS = {"modelopt": modelopt, "torch.ao": torch_ao, "torchao": torchao, "nncf": nncf, "brevitas": brevitas}
