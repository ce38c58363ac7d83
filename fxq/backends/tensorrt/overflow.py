"""Which nodes of a float32 ONNX graph must stay so, since float16 may not hold their values.

The size of each value is measured on probes. Those are only a few samples, so the quantizers, whose ranges come from
all of the calibration data, tell how much larger the values after them can be.
"""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fxq.backends.tensorrt.session import EditedSession
from fxq.execution.batches import Batch

QUANTIZING = ("QuantizeLinear", "DequantizeLinear")

_LARGEST = float(np.finfo(np.float16).max) / 8  # with room for data that is not yet seen
_SMALLEST = 2.0**-17  # float16 has 7 bits left there
_MOST_TRUSTED_RATIO = 64.0  # a probe that fills less of a quantizer's range tells nothing of what follows
# Masks are at or below the first, and are cut to the second. Two of those and a score still add up to a finite value.
_MASKING, _MASK = -1e4, -2e4

# Their results, or sums inside them, grow faster than their input or with its length. No fixed room would do.
_GROWING = frozenset({
    "Cosh", "CumSum", "Exp", "GroupNormalization", "InstanceNormalization", "LpNormalization", "Pow", "ReduceL1",
    "ReduceL2", "ReduceLogSumExp", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Sinh",
})  # fmt: skip
_BOUNDED = frozenset({
    "Cos", "Erf", "GroupNormalization", "HardSigmoid", "InstanceNormalization", "LayerNormalization",
    "LpNormalization", "Sigmoid", "Sin", "Softmax", "Tanh",
})  # fmt: skip
_MOVING = frozenset({
    "Cast", "Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Squeeze", "Tile",
    "Transpose", "Trilu", "Unsqueeze", "Where",
})  # fmt: skip
_CARRYING_MASKS = _MOVING | {"Add", "Max", "Min", "Mul"}
_CARRYING_EXTREMES = _MOVING | {
    "Add", "AveragePool", "Clip", "GlobalAveragePool", "Max", "Min", "Neg", "Reciprocal", "ReduceMax", "ReduceMean",
    "ReduceMin", "Sqrt", "Sub",
}  # fmt: skip


class _Range(NamedTuple):
    low: float
    high: float

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


def fit_to_float16(graph: ir.Graph, path: Path, probes: Sequence[Batch], *, are_made_up: bool) -> set[ir.Node]:
    """Cut the constants of masks to what float16 holds. Returns the nodes that must stay float32.

    Args:
        path: of the file that holds `graph`.
        are_made_up: whether the probes are, and so tell nothing of the size of real inputs.
    """
    ranges = _measured(graph, path, probes)
    ratios = _ratios(graph, ranges, are_made_up)
    masks = {value: way for value in graph.initializers.values() if (way := _way_of_mask(value, ranges))}
    masked = {value for way in masks.values() for value in way}
    unfit = {
        value
        for value, found in ranges.items()
        if not _fits(max(found.high, 0) if value in masked else found.peak, ratios.get(value, 1.0), value in masked)
    }
    unfit -= {value for value in unfit if value.is_initializer() and np.isinf(_array(value)).all()}  # it holds these
    for mask, way in masks.items():
        if unfit.isdisjoint(operand for value in way for reader in value.consumers() for operand in reader.inputs):
            _cut(mask)
        else:  # its scores may be larger than a cut mask
            unfit |= way
    unfit |= _extremes(graph, {value for value in unfit if value.is_initializer()} - masked)
    kept = (node for node in graph if _grows(node, ranges) or not unfit.isdisjoint((*node.inputs, *node.outputs)))
    return _with_quantizers(kept)


def _measured(graph: ir.Graph, path: Path, probes: Sequence[Batch]) -> dict[ir.Value, _Range]:
    """Of each float32 value."""
    results = (value for node in graph for value in node.outputs)
    computed = [value for value in (*graph.inputs, *results) if value.dtype == ir.DataType.FLOAT]

    def give_ranges(copy: ir.Graph) -> None:
        values = ir.convenience.create_value_mapping(copy)
        copy.outputs.clear()
        for value in computed:
            for reduction in ("ReduceMin", "ReduceMax"):
                copy.append(node := ir.node(reduction, [values[str(value.name)]], {"keepdims": 0}))
                node.outputs[0].dtype = ir.DataType.FLOAT
                copy.outputs.append(node.outputs[0])

    session = EditedSession(path, give_ranges)
    ends = np.array([list(map(float, session(probe.inputs))) for probe in probes])
    ranges = dict(zip(computed, map(_Range, ends.min(0)[::2].tolist(), ends.max(0)[1::2].tolist()), strict=True))
    for value in graph.initializers.values():
        if value.dtype == ir.DataType.FLOAT:
            stored = _array(value)
            ranges[value] = _Range(float(stored.min(initial=0)), float(stored.max(initial=0)))
    return ranges


def _ratios(graph: ir.Graph, ranges: Mapping[ir.Value, _Range], are_made_up: bool) -> dict[ir.Value, float]:
    """How many times larger than on the probe each value can be on the calibration data."""
    ratios = {value: math.inf for value in graph.inputs if are_made_up and value in ranges}
    for node in graph:
        ratio = max((ratios.get(value, 1.0) for value in node.inputs if value), default=1.0)
        if node.op_type == "QuantizeLinear":
            values, scale = node.inputs[:2]
            assert values and scale
            ratio = _reach(node) / max(ranges[values].peak, ranges[scale].high) if values in ranges else 1.0
            ratio = max(ratio, 1.0) if ratio <= _MOST_TRUSTED_RATIO else math.inf
        elif node.op_type in _BOUNDED or node.op_type == "Shape":
            ratio = 1.0
        elif node.op_type in ("Gather", "Where"):  # indices and conditions only choose
            chosen = node.inputs[:1] if node.op_type == "Gather" else node.inputs[1:]
            ratio = max(ratios.get(value, 1.0) for value in chosen if value)
        ratios.update(dict.fromkeys(node.outputs, ratio))
    return ratios


def _reach(quantize: ir.Node) -> float:
    """The largest value that a QuantizeLinear holds."""
    _, scale, zero_point = quantize.inputs
    assert scale and zero_point and zero_point.dtype
    return float(_array(scale).max()) * float(zero_point.dtype.max)


def _fits(peak: float, ratio: float, is_masked: bool) -> bool:
    """Written so that NaN does not."""
    if peak <= 0:
        return ratio < math.inf
    return peak * ratio <= _LARGEST and (is_masked or peak * ratio >= _SMALLEST)


def _way_of_mask(constant: ir.Value, ranges: Mapping[ir.Value, _Range]) -> set[ir.Value]:
    """The values that hold `constant`, if it is hugely negative and ends only in softmaxes."""
    if constant not in ranges or not ranges[constant].low <= _MASKING:
        return set()
    way, waiting = set[ir.Value](), [constant]
    while waiting:
        if (value := waiting.pop()) in way:
            continue
        readers = [node for node in value.consumers() if node.op_type not in ("Shape", "Softmax")]
        if value.is_graph_output() or any(node.op_type not in _CARRYING_MASKS for node in readers):
            return set()
        way.add(value)
        waiting += [node.outputs[0] for node in readers]
    return way


def _cut(mask: ir.Value) -> None:
    stored = _array(mask)
    cut = np.where(np.isfinite(stored), np.maximum(stored, _MASK), stored).astype(np.float32)
    mask.name = f"{mask.name}.cut"  # `verify` takes tensors of one name for the same
    mask.const_value = ir.tensor(cut, name=mask.name)


def _is_square(node: ir.Node) -> bool:
    return node.op_type == "Mul" and node.inputs[0] is node.inputs[1]


def _grows(node: ir.Node, ranges: Mapping[ir.Value, _Range]) -> bool:
    return (node.op_type in _GROWING or _is_square(node)) and node.inputs[0] in ranges


def _extremes(graph: ir.Graph, constants: Set[ir.Value]) -> set[ir.Value]:
    """The values that may be out of range whatever the probe shows: a square and its mean, an epsilon and its sum."""
    found = set(constants)
    for node in graph:
        grows = (node.op_type in _GROWING and node.op_type not in _BOUNDED) or _is_square(node)
        if grows or (node.op_type in _CARRYING_EXTREMES and not found.isdisjoint(node.inputs)):
            found.update(value for value in node.outputs if value.dtype == ir.DataType.FLOAT)
    return found


def _with_quantizers(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """A cast between Q, DQ and a layer would keep them from fusing. So they take one type."""
    found, waiting = set[ir.Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            if node.op_type in QUANTIZING:
                waiting += node.successors()
            waiting += [source for source in node.predecessors() if source.op_type in QUANTIZING]
    return found


def _array(constant: ir.Value) -> np.ndarray:
    assert constant.const_value is not None
    return constant.const_value.numpy()
