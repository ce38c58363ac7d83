"""From a float graph and the user's wishes to a plan."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from fxq.capture.ends import BOTH_ENDS, Ends
from fxq.errors import FxqError, some
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.plan import Plan
from fxq.ir.queries import computes_floats, locate
from fxq.ir.views import Operation
from fxq.planning.backend import Backend, Schemes
from fxq.planning.bytes import centring_steps, fold_normalization, takes_bytes
from fxq.planning.insertion import insert_quantizers
from fxq.planning.kernels import PlainKernel
from fxq.planning.layout import Placer
from fxq.planning.matching import choose_kernels
from fxq.planning.regions import stranded_helpers
from fxq.planning.schemes import Scheme
from fxq.planning.selection import select_schemes
from fxq.planning.size_only import SIZE_ONLY, size_only_operations
from fxq.rewrite.engine import apply_rule, first_match


@dataclass(frozen=True)
class Planner:
    """In its methods, `overridden` are the operations that are not to take `scheme`."""

    backend: Backend
    scheme: Scheme
    ends: Ends = BOTH_ENDS
    integer_outputs: bool = False

    def rewrite(self, graph: Graph, overridden: Schemes) -> Schemes:
        """Apply the back end's rewrites. Returns the overrides, which pass from an operation to its parts."""
        _check_float(graph)
        layers, _ = select_schemes(graph, self.backend, self.scheme, overridden, self.ends)
        for layer in (layer for layer, scheme in layers.items() if takes_bytes(scheme)):
            fold_normalization(layer)
        schemes = dict.fromkeys(graph.operations.values(), self.scheme) | dict(overridden)
        schemes |= {layer.op: layers.get(layer) for layer in all_layers(graph)}
        spared = {op for op, choice in overridden.items() if choice is None} | centring_steps(graph)
        spared |= self.backend._spared(graph) | (
            size_only_operations(graph) if self.backend._prefers_integers else set()
        )
        overridden = dict(overridden)
        for rule in self.backend.rewrites(graph, schemes):
            for op in [op for op in graph.operations.values() if op not in spared]:
                if (captures := first_match(rule, op)) is not None:
                    before = set(graph.operations.values()) if op in overridden else None
                    apply_rule(rule, op, captures)
                    if before:
                        overridden |= dict.fromkeys(set(graph.operations.values()) - before, overridden[op])
        return {op: choice for op, choice in overridden.items() if not op._is_removed}

    def plan(self, graph: Graph, overridden: Schemes, why: Mapping[str, str] | None = None) -> Plan[Backend]:
        """`why` gives, by name, the reason for operations that are to compute in float, on quantized weights or not."""
        _check_float(graph)
        schemes, pinned = select_schemes(graph, self.backend, self.scheme, overridden, self.ends)
        _check_parameters(graph, schemes)
        for layer in stranded_helpers(graph, self.backend, schemes, overridden):
            pinned[layer.op.name] = "it lies outside the integer kernels"
            del schemes[layer]
        format = self.scheme.activations if self.integer_outputs else None
        pinned |= {name: reason for name, reason in (why or {}).items() if name in graph.operations}
        placer = Placer(graph, self.backend, self.scheme, schemes, overridden, pinned)
        layout = placer.run(format and dataclasses.replace(format, bits=max(8, format.bits)))
        pinned |= {op.name: SIZE_ONLY for op in placer.size_only if computes_floats(op)}
        choices = choose_kernels(graph, self.backend._quantized_kernels, layout, pinned, {})
        for op, output in layout.after.items():
            choices[op.name] = dataclasses.replace(choices[op.name], output=output)
        outputs = {name: layout.returned[value] for name, value in graph.outputs.items() if value in layout.returned}
        _refuse_unrunnable(graph, plan := Plan(self.backend, choices, outputs), placer.unplaced)
        return plan

    def place(self, graph: Graph, overridden: Schemes, why: Mapping[str, str] | None = None) -> None:
        """Plan, and insert the quantizers."""
        insert_quantizers(graph, self.plan(graph, overridden, why))


def _check_float(graph: Graph) -> None:
    if any(op.quantizer for op in graph.operations.values()):
        raise FxqError(f"{graph.name} is already quantized. Start again from the float model.")


def _check_parameters(graph: Graph, layers: Collection[Layer]) -> None:
    quantized = {variable for layer in layers for variable in (layer.weight, layer.bias)}
    floats = [v for v in graph.variables.values() if v.is_parameter and v.dtype.is_floating_point and v.value.numel()]
    peaks = torch.stack([torch.stack(variable.value.detach().aminmax()).abs().amax() for variable in floats])
    for variable, peak in zip(floats, peaks.tolist(), strict=True):
        if math.isnan(peak) or (math.isinf(peak) and variable in quantized):
            user = f", read by {locate(variable.consumers[0])}," if variable.consumers else ""
            raise FxqError(
                f"{variable.name!r}{user} holds {'NaN' if math.isnan(peak) else 'infinity'}. Repair the weights."
            )


def _refuse_unrunnable(graph: Graph, plan: Plan[Backend], unplaced: Collection[Operation]) -> None:
    """Before calibration, for what has no quantized kernel and that no plain one takes either."""
    plain = [kernel for kernel in plan.backend.kernels if isinstance(kernel, PlainKernel)]
    lacking: dict[Operation, str] = {}
    for op in graph.operations.values():
        if not (op in unplaced or plan[op].kernel) and (op.output.is_tensor or op.subgraphs):
            refusals = [kernel.check and kernel.check(op=op) for kernel in plain]
            if all(refusals):
                lacking[op] = str(refusals[0] if plan.backend._has_float else plan[op].reason)
    # What follows a float operation may be float only for that reason.
    if not (causes := [op for op in lacking if lacking.keys().isdisjoint(op.parents)]):
        return
    first, others = causes[0], sorted({op.type for op in causes} - {causes[0].type})
    integers_only = not plan.backend._has_float
    raise FxqError(
        f"The target {plan.backend.name!r} {'computes only integers, and ' * integers_only}cannot run "
        f"{locate(first)}: {lacking[first]}. "
        + f"Nor can it run {some(others)}. " * bool(others)
        + "Use other operators there, or quantize the parts around it with submodules=[...]."
        + " Or use a target that has float." * integers_only
    )
