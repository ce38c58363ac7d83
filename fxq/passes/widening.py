"""Giving 8 bits to the narrow weights whose rounding harms the outputs most for their size."""

import math

from fxq.errors import some
from fxq.execution.gains import predicted_noise
from fxq.ir.graph import Graph
from fxq.passes.protocol import Pass, Samples
from fxq.passes.raising import Raiser
from fxq.planning.overrides import Overrides
from fxq.planning.ownership import quantized_layers
from fxq.planning.planner import Planner


class Widen(Pass):
    """`share` is the most of the narrow weights that it takes."""

    name = "8 bits for sensitive layers"

    def __init__(self, planner: Planner, overrides: Overrides | None, share: float) -> None:
        self._planner, self._overrides, self._share = planner, overrides, share

    def apply(self, graph: Graph, samples: Samples) -> bool:
        if not any((noise := predicted_noise(graph, samples)).values()):
            return False
        raiser = Raiser(graph, self._planner, self._overrides, samples[:1])
        narrow = {
            op: (noise[quantizer], math.prod(layer.weight.shape))
            for op, [layer, *_] in quantized_layers(graph).items()
            if (quantizer := layer.weight_quantizer) and quantizer.format.bits < 8 and op.name not in raiser.held
        }
        chosen, room = [], self._share * sum(size for _, size in narrow.values())
        for op, (harm, size) in sorted(narrow.items(), key=lambda item: -item[1][0] / item[1][1]):
            if harm and size <= room:
                chosen.append(op)
                room -= size
        if not chosen:
            return False
        wide = self._planner.backend._widened(self._planner.scheme, 8)
        graph._become(raiser.raised({op.name: wide for op in chosen}, "they are sensitive"))
        graph._notes.append(f"At 8 bits for the sake of accuracy: {some(op.module or op.name for op in chosen)}.")
        return True
