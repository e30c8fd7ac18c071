"""The peers' post-training quantizers, with their defaults. The two for ONNX take and write files."""

import copy
import os
import sys

import numpy as np
import onnx
import torch

from fxquant.runtime import load_runtime


def export_float(model, path):
    example, batch = (torch.zeros(2, 3, 224, 224),), ({0: torch.export.Dim("batch")},)
    torch.onnx.export(model, example, path, input_names=["x"], dynamic_shapes=batch, external_data=False, verbose=False)
    graph = onnx.load(path)
    del graph.graph.value_info[:]  # Stale shapes would stop ONNX Runtime's quantizer.
    onnx.save(graph, path)


def modelopt(model, images, excluded=()):
    from qat_peers import import_modelopt

    mtq = import_modelopt()

    with torch.no_grad():
        model = mtq.quantize(
            copy.deepcopy(model), mtq.INT8_DEFAULT_CFG, lambda m: [len(m(x)) for x in images.split(16)]
        )
    for name in excluded:
        mtq.disable_quantizer(model, f"{name}.*")
    return model


def onnxruntime(source, target, images, method):
    load_runtime("onnxruntime")
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __len__(self):
            return len(images)

        def set_range(self, start_index, end_index):
            self.parts = iter(images[start_index:end_index].split(4))

        def get_next(self):
            part = next(self.parts, None)
            return None if part is None else {"x": part.numpy()}

    quantization.quantize_static(
        source,
        target,
        Reader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod[method],
        extra_options={"CalibStridedMinMax": 16},  # Or it would hold every activation of every image.
    )


def nncf(source, target, images, transformer, ignored=()):
    os.environ["NNCF_CI"], sys.modules["openvino_telemetry"] = "1", None  # No telemetry.
    load_runtime("onnxruntime"), load_runtime("openvino")
    import nncf

    data = nncf.Dataset(images.numpy(), lambda image: {"x": image[np.newaxis]})
    kind = nncf.ModelType.TRANSFORMER if transformer else None
    scope = nncf.IgnoredScope(names=list(ignored), validate=False)
    result = nncf.quantize(onnx.load(source), data, subset_size=len(images), model_type=kind, ignored_scope=scope)
    onnx.save(result, target)
