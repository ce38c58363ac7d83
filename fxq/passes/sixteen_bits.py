"""Sixteen bits for the activations that ruin a model at eight, on a chip that has kernels for both."""

import dataclasses

from fxq.errors import some
from fxq.execution.gains import predicted_noise
from fxq.ir.graph import Graph
from fxq.passes.protocol import Pass, Samples
from fxq.passes.raising import Raiser, cheapest_first
from fxq.passes.rescue import Rescue
from fxq.planning.overrides import Overrides
from fxq.planning.ownership import activation_quantizers_by_move, quantized_layers
from fxq.planning.planner import Planner
from fxq.planning.schemes import Scheme
from fxq.planning.work import products

_AIM_DB = 28.0  # for the activations that stay narrow, by themselves


class SixteenBits(Pass):
    name = "16 bits for some activations"

    def __init__(self, planner: Planner, overrides: Overrides | None) -> None:
        self._planner, self._overrides = planner, overrides

    def apply(self, graph: Graph, samples: Samples) -> bool:
        if (wide := _wider(self._planner)) is None:
            return False
        raiser = Raiser(graph, self._planner, self._overrides, samples._with_extremes)
        predicted = predicted_noise(graph, samples)
        noise = {
            move: sum(map(predicted.__getitem__, own)) for move, own in activation_quantizers_by_move(graph).items()
        }
        choices = list(cheapest_first(graph, noise, raiser.held))
        if not choices:
            return False
        enough = (
            raised
            for raised in choices
            if sum(own for move, own in noise.items() if not move <= raised) <= 10 ** (-_AIM_DB / 10)
        )
        chosen = sorted(next(enough, choices[-1]))
        work = {op: sum(map(products, own)) for op, own in quantized_layers(graph).items()}
        share = sum(work[op] for op in chosen) / max(1, sum(work.values()))
        names = some(op.module or op.name for op in chosen)
        graph._become(raiser.raised({op.name: wide for op in chosen}, "they caused much of the error"))
        graph._notes.append(f"At 16 bits for the sake of accuracy ({share:.0%} of the products): {names}.")
        return True


def remedy(planner: Planner, overrides: Overrides | None) -> Pass:
    """For a ruined model: more bits where the target prefers those, and otherwise float."""
    backend = planner.backend
    widens = not backend._has_float or (backend._prefers_integers and _wider(planner))
    return (SixteenBits if widens else Rescue)(planner, overrides)


def _wider(planner: Planner) -> Scheme | None:
    activations, bits = planner.scheme.activations, planner.backend._most_bits
    if activations is None or activations.bits >= bits:
        return None
    return dataclasses.replace(planner.scheme, activations=dataclasses.replace(activations, bits=bits))
