"""Non-maximum suppression at the end of an ONNX graph, with a result of fixed size, and taking it off again.

    rows [batch, boxes, 6 + extras]  =  x1, y1, x2, y2, best score, its class, extras
    kept = Scatter(zeros, NonMaxSuppression(...), score)       0 for each box that is not selected
    detections = rows[TopK(kept)], and zeros where kept is 0

Only the list of selected boxes has a size that depends on the data, so an engine's outputs have none. All operators are
standard ones that TensorRT has had since 8.6. As many empty boxes as there are places are put first, so that there are
always enough for TopK.

TensorRT-RTX lacks NonMaxSuppression. For it a Loop gives the same ``kept``, and takes one box of each image per turn.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from fxquant.errors import ConfigError, unknown
from fxquant.runtime.editor import Editor
from fxquant.runtime.onnx_files import ModelSource, open_model, save_model
from fxquant.runtime.operators import activations

_KEY = "fxquant.nms"  # In the metadata: the settings, and the names that the outputs had and have inside the graph.
_MOST_DETECTIONS = 3839  # TensorRT's limit for TopK.
_BOX_FORMATS = ("cxcywh", "xyxy")
# One turn of the loop. It reads each box's corners, area and class, and the constants, from the graph around it.
_TURN = """turn (int64 number, bool going_on, float[?, ?, 1] left, float[?, ?, 1] kept)
    => (bool any_left, float[?, ?, 1] now_left, float[?, ?, 1] now_kept) {
    score, index = TopK<axis = 1>(left, one)
    zeros = Mul(left, zero)
    taken = ScatterElements<axis = 1>(zeros, index, score)
    now_kept = Add(kept, taken)
    indices = Expand(index, pair)
    its_low = GatherElements<axis = 1>(low, indices)
    its_high = GatherElements<axis = 1>(high, indices)
    its_area = GatherElements<axis = 1>(area, index)
    its_class = GatherElements<axis = 1>(group, index)
    inner_low = Max(low, its_low)
    inner_high = Min(high, its_high)
    sides = Sub(inner_high, inner_low)
    overlaps = Relu(sides)
    width, height = Split<axis = 2>(overlaps, halves)
    shared = Mul(width, height)
    both = Add(area, its_area)
    union = Sub(both, shared)
    iou = Div(shared, union)
    is_near = Greater(iou, limit)
    is_alike = Equal(group, its_class)
    is_suppressed = And(is_near, is_alike)
    others = Sub(left, taken)
    now_left = Where(is_suppressed, zero, others)
    best_left = ReduceMax<keepdims = 0>(now_left)
    any_left = Greater(best_left, zero)
}"""


@dataclass(frozen=True, kw_only=True)
class NMS:
    """Asks ``convert_deploy`` for one output [batch, max_detections, 6 + extras]: x1, y1, x2, y2, score, class, extras.

    By default it reads the first output as YOLO's [batch, 4 + classes + extras, boxes], with centres and sizes.
    ``classes`` is needed if there are extras, such as the coefficients of masks. Otherwise ``boxes`` and ``scores``
    name two outputs, [batch, boxes, 4] and [batch, boxes, classes], and ``box_format`` is "xyxy" or "cxcywh".

    Each box has its best class. It suppresses only boxes of that class, unless NMS is ``agnostic``.
    """

    classes: int | None = None
    score_threshold: float = 0.25
    iou_threshold: float = 0.45
    max_detections: int = 300
    agnostic: bool = False
    boxes: str | None = None
    scores: str | None = None
    box_format: str | None = None

    def __post_init__(self) -> None:
        for name in ("score_threshold", "iou_threshold"):
            if not isinstance(value := getattr(self, name), int | float) or not 0 <= value <= 1:
                raise ConfigError(f"{name} must be a number from 0 to 1, not {value!r}.")
        if type(self.max_detections) is not int or not 1 <= self.max_detections <= _MOST_DETECTIONS:
            raise ConfigError(f"max_detections must be from 1 to {_MOST_DETECTIONS}, not {self.max_detections!r}.")
        if self.classes is not None and (type(self.classes) is not int or self.classes < 1):
            raise ConfigError(f"classes must be the number of classes, not {self.classes!r}.")
        if self.agnostic not in (True, False):
            raise ConfigError(f"agnostic must be True or False, not {self.agnostic!r}.")
        if self.box_format not in (None, *_BOX_FORMATS):
            raise unknown("box_format", self.box_format, _BOX_FORMATS)
        if (self.boxes or self.scores) and not (self.boxes and self.scores and self.box_format):
            raise ConfigError("For separate outputs, give boxes, scores and box_format, which is 'xyxy' or 'cxcywh'.")

    def check(self, outputs: dict[str, np.ndarray]) -> None:
        """Raise unless the outputs for an example have the layout that these settings describe."""
        for name in (each for each in (self.boxes, self.scores) if each and each not in outputs):
            raise unknown("output in nms", name, outputs)
        name = self.scores or next(iter(outputs))
        x, least = outputs[name], self.classes or 1
        if self.boxes:
            boxes = outputs[self.boxes]
            layout, fits = "[batch, boxes, classes], beside boxes of [batch, boxes, 4]", x.ndim == 3
            fits = fits and boxes.shape == (*x.shape[:2], 4) and x.shape[2] >= least and boxes.dtype.kind == "f"
        else:
            layout, fits = "[batch, 4 + classes + extras, boxes]", x.ndim == 3 and x.shape[1] >= 4 + least
        if not fits or x.dtype.kind != "f":
            raise ConfigError(f"nms reads {name!r} as {layout}, and its shape is {list(x.shape)}. See help(NMS).")
        scores = x[..., : self.classes] if self.boxes else x[:, 4:][:, : self.classes]
        if not ((scores >= 0) & (scores <= 1)).all():
            raise ConfigError(
                f"nms reads {name!r} as {layout}, and its scores do not lie from 0 to 1. Give classes if there are "
                "extras. If it has another layout or holds logits, export a module that converts it."
            )


class AppendNmsPass(ir.passes.InPlacePass):
    """Requires outputs that `NMS.check` accepts. The detections come first, and the other outputs stay."""

    def __init__(self, nms: NMS, as_loop: bool = False) -> None:
        self.nms, self.as_loop = nms, as_loop

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.editor, graph, nms = Editor(model), model.graph, self.nms
        outputs = {str(each.name): each for each in graph.outputs}
        read = [outputs[nms.boxes], outputs[nms.scores]] if nms.boxes and nms.scores else [graph.outputs[0]]
        name = self.editor.fresh("detections") if nms.boxes else str(read[0].name)
        self._end = ir.node("Identity", [read[0]])  # The new nodes go before it.
        graph.append(self._end)
        channels = self._channels(read)
        classes = nms.classes or channels
        width = 6 + channels - classes
        result = self._detections(*self._parts(read, classes, channels), classes, width)
        graph.remove(self._end, safe=True)
        if not nms.boxes:
            read[0].name = self.editor.fresh(f"{name}_before_nms")
        batch = read[0].shape[0] if read[0].shape else None
        result.name, result.type = name, ir.TensorType(ir.DataType.FLOAT)
        result.shape = ir.Shape([batch, nms.max_detections, width])
        graph.outputs[:] = [result, *(each for each in outputs.values() if each not in read)]
        inner = {name: value.name for name, value in outputs.items()}
        model.metadata_props[_KEY] = json.dumps({**asdict(nms), "outputs": inner})
        return ir.passes.PassResult(model, True)

    def _channels(self, read: list[ir.Value]) -> int:
        """Return the number of classes and extras together."""
        shape = read[-1].shape
        if not shape or not isinstance(count := shape[2 if self.nms.boxes else 1], int):
            raise ConfigError("nms needs a fixed number of classes. Leave that axis out of dynamic_axes.")
        return count if self.nms.boxes else count - 4

    def _op(self, op_type: str, *inputs: ir.Value | np.generic | list[int], **attributes: object) -> ir.Value:
        """Add a node, and return its result. Numbers become constants."""
        values = [x if isinstance(x, ir.Value) else self._constant(x) for x in inputs]
        return self.editor.add(self._end, f"nms_{op_type.lower()}", op_type, *values, **attributes)  # type: ignore[arg-type]

    def _constant(self, number: np.generic | list[int]) -> ir.Value:
        array = np.array(number, np.int64 if isinstance(number, list) else None)
        return self.editor.constant(f"nms.{array.tolist()}".replace(" ", ""), array)

    def _columns(self, x: ir.Value, start: int, stop: int) -> ir.Value:
        return self._op("Slice", x, [start], [stop], [2])

    def _top(self, x: ir.Value, count: int, axis: int) -> tuple[ir.Value, ir.Value]:
        values = self._op("TopK", x, [count], axis=axis)
        return values, self._second_result(values)

    def _second_result(self, first: ir.Value) -> ir.Value:
        node = first.producer()
        assert node is not None
        node.resize_outputs(2)
        node.outputs[1].name = self.editor.fresh(f"{first.name}_second")
        return node.outputs[1]

    def _parts(self, read: list[ir.Value], classes: int, channels: int) -> tuple[ir.Value, ir.Value, list[ir.Value]]:
        """Return the corners, the scores and any extras, each [batch, boxes, channels]."""
        op, nms = self._op, self.nms
        rows = op("Concat", *read, axis=2) if nms.boxes else op("Transpose", read[0], perm=[0, 2, 1])
        rows = op("Pad", rows, [0, nms.max_detections, 0, 0, 0, 0])
        if nms.box_format == "xyxy":
            corners = self._columns(rows, 0, 4)
        else:
            centres, halves = self._columns(rows, 0, 2), op("Mul", self._columns(rows, 2, 4), np.float32(0.5))
            corners = op("Concat", op("Sub", centres, halves), op("Add", centres, halves), axis=2)
        extras = [self._columns(rows, 4 + classes, 4 + channels)] if classes < channels else []
        return corners, self._columns(rows, 4, 4 + classes), extras

    def _detections(
        self, corners: ir.Value, scores: ir.Value, extras: list[ir.Value], classes: int, width: int
    ) -> ir.Value:
        op, nms, zero = self._op, self.nms, np.float32(0)
        best, labels = self._top(scores, 1, axis=2)
        label = op("Cast", labels, to=ir.DataType.FLOAT)
        rows = op("Concat", corners, best, label, *extras, axis=2)
        kept = (
            self._by_loop(corners, best, label) if self.as_loop else self._by_operator(corners, best, labels, classes)
        )
        top, order = (op("Unsqueeze", each, [2]) for each in self._top(kept, nms.max_detections, axis=1))
        order = op("Expand", order, [1, 1, width])
        return op("Where", op("Greater", top, zero), op("GatherElements", rows, order, axis=1), zero)

    def _by_operator(self, corners: ir.Value, best: ir.Value, labels: ir.Value, classes: int) -> ir.Value:
        """Return [batch, boxes], with the score of each box that is kept and zeros for the others."""
        op, nms, scores = self._op, self.nms, best
        if not nms.agnostic:
            numbers = self.editor.constant("nms.classes", np.arange(classes, dtype=np.int64).reshape(1, 1, -1))
            scores = op("Where", op("Equal", labels, numbers), best, np.float32(0))
        by_class = op("Transpose", scores, perm=[0, 2, 1])
        thresholds = np.float32(nms.iou_threshold), np.float32(nms.score_threshold)
        selected = op("NonMaxSuppression", corners, by_class, [nms.max_detections], *thresholds)
        # An empty box is always listed, so that no later tensor is empty.
        first = self.editor.constant("nms.first_box", np.zeros((1, 2), np.int64))
        places = op("Concat", op("Gather", selected, [0, 2], axis=1), first, axis=0)
        best = op("Squeeze", best, [2])
        return op("ScatterND", op("ConstantOfShape", op("Shape", best)), places, op("GatherND", best, places))

    def _by_loop(self, corners: ir.Value, best: ir.Value, label: ir.Value) -> ir.Value:
        """Return the same without that operator."""
        op, nms, zero = self._op, self.nms, np.float32(0)
        low, high = self._columns(corners, 0, 2), self._columns(corners, 2, 4)
        sides = op("Sub", high, low)
        outer = {"low": low, "high": high, "group": op("Mul", label, zero) if nms.agnostic else label}
        outer["area"] = op("Mul", self._columns(sides, 0, 1), self._columns(sides, 1, 2))
        numbers: dict[str, np.generic | list[int]] = {"one": [1], "pair": [1, 1, 2], "halves": [1, 1], "zero": zero}
        outer |= {name: self._constant(x) for name, x in (numbers | {"limit": np.float32(nms.iou_threshold)}).items()}
        parsed = onnx.parser.parse_graph(_TURN)
        parsed.input.extend(onnx.ValueInfoProto(name=name) for name in outer)  # Or they are logged as missing.
        turn = ir.serde.deserialize_graph(parsed)
        for _ in outer:
            stand_in = turn.inputs.pop()
            stand_in.replace_all_uses_with(outer[str(stand_in.name)])
        for value in activations(turn):
            value.name = self.editor.fresh(f"nms_turn_{value.name}")
        for node in turn:
            node.name = f"{node.op_type}_{node.outputs[0].name}"
        left = op("Where", op("Greater", best, np.float32(nms.score_threshold)), best, zero)
        start = np.int64(nms.max_detections), np.bool(True), left, op("Mul", left, zero)
        return op("Squeeze", self._second_result(op("Loop", *start, body=turn)), [2])


def has_nms(path: Path) -> bool:
    return _KEY in open_model(path).metadata_props


def remove_nms(model: ir.Model) -> ir.Model:
    """Undo `AppendNmsPass` in place, if it has run, and return the model."""
    if _KEY in model.metadata_props:
        values = ir.convenience.create_value_mapping(model.graph)
        names = json.loads(model.metadata_props.pop(_KEY))["outputs"]
        model.graph.outputs[:] = [values[inner] for inner in names.values()]
        RemoveUnusedNodesPass()(model)
        for name, inner in names.items():
            values[inner].name = name
    return model


def before_nms(path: Path) -> ModelSource:
    """Return a file's model without the NMS that was appended to it, or the path itself if it has none."""
    return ir.to_proto(_loaded_without_nms(path)) if has_nms(path) else path


def copy_without_nms(path: Path, folder: Path) -> Path:
    """Write a file's model without NMS into ``folder``, and return it. A file that has none is returned itself."""
    if not has_nms(path):
        return path
    save_model(_loaded_without_nms(path), folder / path.name)
    return folder / path.name


def with_nms_as_loop(path: Path, copy: Path) -> Path:
    """Write a file's model to ``copy`` with NMS as a loop, and return it. One without NMS is returned itself."""
    if (text := open_model(path).metadata_props.get(_KEY)) is None:
        return path
    nms = NMS(**{name: value for name, value in json.loads(text).items() if name != "outputs"})
    save_model(AppendNmsPass(nms, as_loop=True)(_loaded_without_nms(path)).model, copy)
    return copy


def _loaded_without_nms(path: Path) -> ir.Model:
    return remove_nms(ir.external_data.load_to_model(open_model(path)))
