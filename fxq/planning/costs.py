"""The time that a plan takes, from its shapes alone.

No clock is read, so the same call gives the same plan on every machine.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Self

from fxq.ir.graph import Graph
from fxq.ir.layers import layers_of, unquantized
from fxq.ir.operators import CLAMPS
from fxq.ir.plan import Choice
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.planning.kernels import Kernel
from fxq.planning.work import CONVERSION, USUAL_COST, example_samples, products, size, work_in_float

Work = Counter[str]  # amounts, by terms such as "integer depthwise products"

_KINDS = {
    **dict.fromkeys(("add", "sub"), "add"),
    **dict.fromkeys(("mul", "div"), "mul"),
    **dict.fromkeys(("cat", "pad", "permute", "pixel_shuffle", "transpose", "upsample_nearest2d"), "copy"),
    **dict.fromkeys(("adaptive_avg_pool2d", "avg_pool2d", "max_pool2d", "mean", "sum"), "pool"),
    **dict.fromkeys(("group_norm", "instance_norm", "layer_norm", "rms_norm", "softmax"), "norm"),
    **dict.fromkeys((*CLAMPS, "hardsigmoid", "hardswish", "leaky_relu"), "clamp"),
    **dict.fromkeys(("matmul", "scaled_dot_product_attention"), "attention"),
}
_GATES = ("sigmoid", "clamp")
_OVERHEAD_NS = 5e5  # below this, calls and threads decide a model's time, and not its arithmetic


@dataclass(frozen=True)
class Costs:
    """A runtime's nanoseconds for a unit of each kind of work.

    Without `rates`, times are rough ones in no unit: each kernel's `cost`, times the work of its operators in float.
    """

    rates: Mapping[str, float] | None = None

    @classmethod
    def measured(cls, package: Any) -> Self:
        """Those that `scripts/benchmark costs` has fitted, and written into a back end's directory."""
        return cls(json.loads(files(package).joinpath("costs.json").read_text(encoding="utf-8"))["nanoseconds"])

    def operation(self, op: Operation, kernel: Kernel | None, mode: str, share: float = 1.0) -> float:
        """For that `share` of the example batch."""
        if self.rates is None:
            return work_in_float(op) * (kernel.cost if kernel else 1.0) * share
        if kernel and kernel.cost != USUAL_COST:  # as its user states it
            return kernel.cost * self.operation(op, None, "float", share)
        return self._time(self.work(op, mode, share))

    def work(self, op: Operation, mode: str, share: float) -> Work:
        """A runtime's subclass may tell other kinds apart."""
        return operation_work(op, mode, share)

    def conversion(self, variable: Variable, share: float = 1.0) -> float:
        """Between float and integers."""
        return self._time(conversion_work(variable, share)) if self.rates else CONVERSION * size(variable) * share

    def _time(self, work: Work) -> float:
        return sum((self.rates or {}).get(term, 0.0) * amount for term, amount in work.items())


def latency(graph: Graph) -> float:
    """The expected share of the float model's, at the batch size where that is the highest."""
    assert graph.plan is not None
    shares, costs = telling_shares(graph) or [1.0], graph.plan.backend.costs
    return max(planned_time(graph, costs, share) / (float_time(graph, costs, share) or 1.0) for share in shares)


def telling_shares(graph: Graph) -> list[float]:
    """Of the example batch: one sample, and all. It leaves out those whose time is unknown, or all overhead."""
    if graph.plan is None or (costs := graph.plan.backend.costs).rates is None:
        return []
    shares = dict.fromkeys([1 / example_samples(graph), 1.0])
    return [share for share in shares if float_time(graph, costs, share) > _OVERHEAD_NS]


def planned_time(graph: Graph, costs: Costs, share: float) -> float:
    """What a rewrite has added counts only on integers, since in float it would not have been added."""
    computing = (op for op in graph.operations.values() if computes(op) and (op._choice.kernel or not is_added(op)))
    converting = sum(costs.conversion(value, share) for value in conversions(graph))
    return converting + sum(operation_time(op, share) for op in computing)


def operation_time(op: Operation, share: float = 1.0) -> float:
    """As it is planned."""
    backend, choice = op.graph._plan.backend, op._choice
    kernel = next((kernel for kernel in backend.kernels if kernel.name == choice.kernel), None)
    return backend.costs.operation(op, kernel, mode_of(choice), share)


def float_time(graph: Graph, costs: Costs, share: float = 1.0) -> float:
    """Of the model that `graph` was made from."""
    computing = (op for op in graph.operations.values() if computes(op) and not (is_added(op) or op._inserted))
    return sum(costs.operation(op, None, "float", share) for op in computing)


def planned_work(graph: Graph, share: float) -> Work:
    """What the rates are fitted to."""
    assert graph.plan is not None
    costs = graph.plan.backend.costs
    parts = [costs.work(op, mode_of(op._choice), share) for op in graph.operations.values() if computes(op)]
    return sum([*parts, *(conversion_work(value, share) for value in conversions(graph))], Work())


def operation_work(op: Operation, mode: str, share: float) -> Work:
    kind, layers = _kind(op), layers_of(op)
    if kind == "clamp" and _is_absorbed(op, mode):
        return Work()
    # A layer's products count its input. Any other operation goes by its largest tensor.
    read = () if layers else op.inputs
    tensors = [op.output, *(value for value in read if value.is_tensor and not value.is_constant)]
    amounts = {"values": max(map(size, tensors)) * share}
    if kind == "scaling" and mode == "float":  # it is written as these two
        return Work({"calls": 2, "float mul values": amounts["values"], "float add values": amounts["values"]})
    if kind == "attention":
        amounts["products"] = size(op.inputs[0]) * _positions(op) * share
    elif layers and kind not in ("lookup", "scaling"):
        amounts["products"] = sum(map(products, layers)) * share
    if kind in ("dense", "linear", "pointwise"):
        amounts["weights"] = size(layers[0].weight)
    return Work({"calls": 1} | {f"{mode} {kind} {unit}": amount for unit, amount in amounts.items()})


def conversion_work(variable: Variable, share: float) -> Work:
    """An image also changes its layout, since integer convolutions keep the channels last."""
    kind = "image conversion" if len(variable.shape) > 3 else "conversion"
    return Work({"calls": 1, f"{kind} values": size(variable) * share})


def conversions(graph: Graph) -> Iterator[Variable]:
    """Each tensor that is quantized apart from a kernel, and each that is dequantized for a float operation."""
    for node in graph.operations.values():
        if node.quantizer and not node.inputs[0].is_constant and node._operator.format.granularity == "tensor":
            if not ((writer := node.inputs[0].producer) and writer._choice.requantizes):
                yield node.output
            if any(reader is None or not reader._choice.kernel for reader in readers_on_grid(node.output)):
                yield node.output


def readers_on_grid(variable: Variable) -> Iterator[Operation | None]:
    """Those that compute from its values, also after they were moved. None stands for the graph's caller."""
    yield from [None] * variable.is_output
    for op in variable.consumers:
        if passes_scale(op) and op.inputs[0] == variable:
            yield from (reader for output in op.outputs for reader in readers_on_grid(output))
        elif not op.quantizer and op.output.is_tensor:
            yield op


def mode_of(choice: Choice) -> str:
    """A "packed" kernel takes integer weights and float inputs."""
    if choice.kernel is None:
        return "float"
    rounded = (used.format for used in choice.inputs if used and used.kind == "dynamic")
    return "packed" if any(format.granularity != "tensor" for format in rounded) else "integer"


def computes(op: Operation) -> bool:
    is_real = op.output.is_tensor and op.output.dtype.is_floating_point and not op.output.is_constant
    return is_real and not op.quantizer and (op.type in _KINDS or not passes_scale(op))


def is_added(op: Operation) -> bool:
    """Whether the float model does without it, since a rewrite split it off SiLU, hard-swish or a gate."""
    if op._is_helper:
        return op.type == "mul" or any(reader and reader.type in _GATES for reader in _readers(op))
    gates = (source for source in _sources(op) if op.type == "mul" and source.type in _GATES)
    return any(step._is_helper for gate in gates for step in _sources(gate))


def _kind(op: Operation) -> str:
    if not (layers := layers_of(op)):
        return _KINDS.get(op.type, "curve")
    layer = layers[0]
    if layer.kind not in ("conv", "conv_transpose"):
        return "lookup" if layer.kind == "embedding" else "linear"
    taps = math.prod(layer.weight.shape[2:])
    if layer.is_depthwise:  # runtimes have special kernels for the usual windows
        return {1: "scaling", 9: "depthwise", 25: "depthwise"}.get(taps, "wide depthwise")
    if layer.groups > 1:  # a group may not fill a vector
        return "narrow grouped" if layer.weight.shape[1] % 16 else "grouped"
    return "pixels" if layer.reads_pixels else "pointwise" if taps == 1 else "dense"


def _is_absorbed(clamp: Operation, mode: str) -> bool:
    """By the kernel before it."""
    source = clamp.inputs[0].producer
    return source is not None and (mode == "integer" or source.type == "add" or bool(layers_of(source)))


def _positions(attention: Operation) -> int:
    """What each value of the first input is multiplied with."""
    if attention.type == "matmul":
        return attention.output.shape[-1] or 1 if attention.output.shape else 1
    return 2 * (attention.inputs[1].shape[-2] or 1)


def _sources(op: Operation) -> list[Operation]:
    return [source for value in op.inputs if (source := unquantized(value).producer)]


def _readers(op: Operation) -> list[Operation]:
    return [reader for child in op.children for reader in (child.children if child.quantizer else [child])]
