"""Keeping float the few layers that ruin a model, where that costs little."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from fxq.execution.feeds import Feed
from fxq.execution.gains import predicted_noise
from fxq.ir.graph import Graph
from fxq.passes.protocol import Pass, Samples
from fxq.passes.raising import Raiser
from fxq.quant.costs import cost_in_float
from fxq.quant.overrides import Overrides
from fxq.quant.ownership import Move, quantized_layers, quantizers_by_move
from fxq.quant.placement import Placement

_MOST_LAYERS = 3
_MOST_TIME, _MOST_WEIGHTS = 0.3, 0.05  # of the model's
_LEAST_SHARE = 0.1  # of the noise, that each layer must remove


class Rescue(Pass):
    name = "a few layers in float"

    def __init__(self, placement: Placement, overrides: Overrides | None) -> None:
        self._placement, self._overrides = placement, overrides

    def apply(self, graph: Graph, samples: Samples) -> bool:
        raiser = Raiser(graph, self._placement, self._overrides, samples)
        layers, noise = quantized_layers(graph), noise_by_move(graph, samples)

        def is_affordable(move: Move) -> bool:
            chosen, every = ([layer for op in ops for layer in layers[op]] for ops in (move, layers))
            weights = [sum(math.prod(layer.weight.shape) for layer in own) for own in (chosen, every)]
            is_quick = cost_in_float(chosen) <= _MOST_TIME * cost_in_float(every)
            return len(move) <= _MOST_LAYERS and is_quick and weights[0] <= _MOST_WEIGHTS * weights[1]

        if not (move := ruinous_layers(noise, raiser.held, is_affordable)):
            return False
        graph._become(raiser.raised({op.name: None for op in move}, "they caused much of the error, and cost little"))
        return True


def noise_by_move(graph: Graph, feeds: Sequence[Feed]) -> dict[Move, float]:
    predicted = predicted_noise(graph, feeds)
    return {move: sum(predicted[own] for own in group) for move, group in quantizers_by_move(graph).items()}


def ruinous_layers(noise: Mapping[Move, float], held: Collection[str], is_affordable: Callable[[Move], bool]) -> Move:
    """Those that remove the most noise, beyond a share that each must earn."""
    least = _LEAST_SHARE * sum(noise.values())
    notable = [move for move, own in noise.items() if own > least / 4 and not any(op.name in held for op in move)]
    unions = (
        Move().union(*moves) for count in range(_MOST_LAYERS + 1) for moves in itertools.combinations(notable, count)
    )

    def profit(raised: Move) -> float:
        return sum(own for move, own in noise.items() if move <= raised) - least * len(raised)

    return max(filter(is_affordable, dict.fromkeys(unions)), key=profit)
