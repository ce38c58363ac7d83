"""Drawing up the plan: which kernel the runtime will run each operation of a quantized graph on."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layers_of
from fxq.ir.plan import Choice, Plan
from fxq.ir.views import Operation, passes_scale
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer, GridQuantizer
from fxq.planning.kernels import Kernel, Match, Operands, Situation


def survey(graph: Graph, target: Any, kept_float: Mapping[str, str]) -> Plan[Any]:
    """`kept_float` gives the reason for each operation that placement was told, or chose, to leave alone."""
    situation, kernels, choices = _Survey(target), target._kernels, dict[str, Choice]()
    operations = [op for op in graph.operations.values() if op.type != "quantize"]
    for op in reversed(operations):
        if op.name not in choices:
            choice = situation.choice(op, kernels, kept_float, choices)
            choices |= dict.fromkeys(choice.operations, choice)
    return Plan(target, {op.name: choices[op.name] for op in operations})


def candidates(op: Operation, kernels: Iterable[Kernel], situation: Situation) -> list[tuple[Kernel, Match | str]]:
    """Each kernel whose pattern ends at `op`, with its match or with why it declines."""
    return [(kernel, found) for kernel in kernels for found in kernel._matches(op, situation)]


def may_saturate(target: Any, layer: Layer, operands: Operands | None, has_kernel: bool) -> bool:
    """Whether a layer may run on the kernels that `fxq.numerics.pairs` describes."""
    if not (target.saturates_pairs and operands and operands.activations) or layer.is_depthwise:  # those widen first
        return False
    weights, activations = operands.weights, operands.activations
    is_int8 = all(format.element.integer_bits == 8 and not format.block for format in (weights, activations))
    return is_int8 and weights.symmetric and (has_kernel or (operands.dynamic and layer.kind in target.integer_layers))


class _Survey:
    """The situation that a graph's own quantizers show."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def operands(self, layer: Layer) -> Operands | None:
        if (weights := layer.weight_quantizer) is None:
            return None
        source = layer.input.quantizer
        activations = source.format if isinstance(source, ActivationQuantizer | DynamicQuantizer) else None
        return Operands(weights.format, activations, isinstance(source, DynamicQuantizer))

    def wants_integers(self, op: Operation) -> bool:
        return bool(self._way_to_quantizer(op))

    def choice(
        self, op: Operation, kernels: Sequence[Kernel], kept_float: Mapping[str, str], taken: Mapping[str, Choice]
    ) -> Choice:
        if op.name in kept_float:
            return Choice((op.name,), reason=kept_float[op.name], _is_decided=True)
        if any(layer.weight_quantizer is None for layer in layers_of(op)):
            return Choice((op.name,), reason="switched off")
        if passes_scale(op) and isinstance(op.output.quantizer, ActivationQuantizer):
            return Choice((op.name,), f"{op.type} of integers")
        reason = "the target has no kernel for it"
        for kernel, found in candidates(op, kernels, self):
            if isinstance(found, Match) and any(
                own.name in kept_float or own.name in taken for own in found.operations
            ):
                continue
            if not (refusal := found if isinstance(found, str) else self._missing_grid(found)):
                return self._on_kernel(found)  # type: ignore[arg-type]
            reason = f"{kernel.name} declines: {refusal}"
        return Choice((op.name,), reason=reason, _saturates=self._saturates(layers_of(op), has_kernel=False))

    def _missing_grid(self, match: Match) -> str | None:
        for op, port in match.edges:
            if not isinstance(source := op.inputs[port].quantizer, GridQuantizer):
                return "an input is float"
            if not match.kernel._takes(source.format):
                return f"it does not take {source.format}"
        if match.kernel.output == "float":
            return None
        way = self._way_to_quantizer(match.root)
        fits = way and (match.layers or match.kernel._takes(way[-1]._operator.format))
        return None if fits else "no later kernel reads its integers"

    def _on_kernel(self, match: Match) -> Choice:
        requantizes = match.kernel.output == "quantized"
        fused = self._way_to_quantizer(match.root)[:-1] if requantizes else []
        is_static = match.layers and all(isinstance(own.input.quantizer, ActivationQuantizer) for own in match.layers)
        return Choice(
            tuple(op.name for op in (*match.operations, *fused)),
            match.kernel.name,
            requantizes=requantizes,
            _written_at=match.root.name if match.kernel.write else None,
            _saturates=self._saturates(match.layers, has_kernel=True),
            _bias_bits=self._target.bias_bits if is_static else None,
        )

    def _saturates(self, layers: Iterable[Layer], *, has_kernel: bool) -> bool:
        return any(may_saturate(self._target, layer, self.operands(layer), has_kernel) for layer in layers)

    def _way_to_quantizer(self, op: Operation) -> list[Operation]:
        """Any activation function that a kernel ending at `op` absorbs, and the quantizer after it; or nothing."""
        way = [op.output.sole_consumer]
        if way[0] and way[0].type in self._target.fused_activations:
            way.append(way[0].output.sole_consumer)
        return way if way[-1] and isinstance(way[-1].quantizer, ActivationQuantizer) else []  # type: ignore[return-value]
