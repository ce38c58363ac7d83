"""Keeping float the few layers that ruin a model, where that costs little."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from fxq.errors import some
from fxq.execution.feeds import Feed
from fxq.execution.gains import predicted_noise
from fxq.execution.meter import decibels
from fxq.ir.graph import Graph
from fxq.ir.views import Operation
from fxq.passes.protocol import Pass, Samples
from fxq.passes.raising import Raiser
from fxq.planning.costs import cost_in_float
from fxq.planning.overrides import Overrides
from fxq.planning.ownership import Move, quantized_layers, quantizers_by_move
from fxq.planning.planner import Planner
from fxq.planning.schemes import Scheme

_MOST_LAYERS = 3
_MOST_TIME = 0.3  # of the model's
# A layer with more weights than this number, and this share of all, keeps them as integers, or the file would swell.
_FEW_WEIGHTS, _SMALL_SHARE = 4096, 0.002
_LEAST_GAIN_DB = 0.6  # for each layer
_NOTABLE_SHARE = 0.025


class Rescue(Pass):
    name = "a few layers in float"

    def __init__(self, planner: Planner, overrides: Overrides | None) -> None:
        self._planner, self._overrides = planner, overrides

    def apply(self, graph: Graph, samples: Samples) -> bool:
        raiser = Raiser(graph, self._planner, self._overrides, samples._with_extremes)
        layers, noise = quantized_layers(graph), noise_by_move(graph, samples)

        costs = {op: cost_in_float(own) for op, own in layers.items()}
        sizes = {op: sum(math.prod(layer.weight.shape) for layer in own) for op, own in layers.items()}

        def is_affordable(move: Move) -> bool:
            return len(move) <= _MOST_LAYERS and sum(costs[op] for op in move) <= _MOST_TIME * sum(costs.values())

        def scheme(op: Operation) -> Scheme | None:
            is_small = sizes[op] <= max(_FEW_WEIGHTS, _SMALL_SHARE * sum(sizes.values()))
            return None if is_small else Scheme(layers[op][0].weight_quantizer.format)  # type: ignore[union-attr]

        if not (move := sorted(ruinous_layers(noise, raiser.held, is_affordable))):
            return False
        graph._become(raiser.raised({op.name: scheme(op) for op in move}, "they caused much of the error"))
        share = sum(costs[op] for op in move) / sum(costs.values())
        names = some(op.module or op.name for op in move)
        graph._notes.append(f"Off the integer kernels for the sake of accuracy ({share:.0%} of the work): {names}.")
        return True


def noise_by_move(graph: Graph, feeds: Sequence[Feed]) -> dict[Move, float]:
    predicted = predicted_noise(graph, feeds)
    return {move: sum(predicted[own] for own in group) for move, group in quantizers_by_move(graph).items()}


def ruinous_layers(noise: Mapping[Move, float], held: Collection[str], is_affordable: Callable[[Move], bool]) -> Move:
    """Those that gain the most, beyond what each must earn."""
    total = sum(noise.values()) or 1.0
    notable = [
        move for move, own in noise.items() if own > _NOTABLE_SHARE * total and not any(op.name in held for op in move)
    ]
    unions = (
        Move().union(*moves) for count in range(_MOST_LAYERS + 1) for moves in itertools.combinations(notable, count)
    )

    def profit(raised: Move) -> float:
        left = 1 - sum(own for move, own in noise.items() if move <= raised) / total
        return decibels(max(left, _NOTABLE_SHARE)) - _LEAST_GAIN_DB * len(raised)

    return max(filter(is_affordable, dict.fromkeys(unions)), key=profit)
