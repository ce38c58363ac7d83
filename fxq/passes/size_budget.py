"""Spending bytes on the weights whose rounding harms the outputs most."""

import dataclasses
import math
from collections.abc import Callable, Iterator

from fxq.errors import FxqError
from fxq.execution.gains import predicted_noise
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.passes.protocol import Pass, Samples
from fxq.passes.replanning import Replanner, Request
from fxq.passes.symmetric_blocks import packed_weights
from fxq.passes.weight_tying import parted
from fxq.planning.planner import Planner
from fxq.planning.schemes import Scheme, name_of
from fxq.planning.sizes import planned_bytes, weight_bytes
from fxq.planning.upgrades import offers, weight_upgrades, within

_NARROWEST = 4  # bits. A file stores fewer in as many


class MixedPrecision(Pass):
    """It runs before weights are rounded, so that rounding sees their final widths.

    Without `max_bytes`, it spends what symmetric blocks will save in zero points.
    """

    name = "mixed-precision"
    _changes_floats = True

    def __init__(self, request: Request, max_bytes: float | None, *, is_last: bool) -> None:
        self._request, self._max_bytes = request, max_bytes
        self._credit = 0.0 if is_last else math.inf

    def apply(self, graph: Graph, samples: Samples) -> bool:
        if self._max_bytes is None:
            room = sum(weight.zero_point.numel() * weight.format.bits / 8 for weight in packed_weights(graph))
        else:
            room = self._max_bytes - _bytes_once_tied(graph)
        if room <= 0 or not any((noise := predicted_noise(graph, samples)).values()):
            return False
        replanner = Replanner(graph, self._request)
        held = replanner.held | {layer.op.name for pair in parted(graph).items() for layer in pair}
        useful = (upgrade for upgrade in weight_upgrades(graph, noise, held) if upgrade.noise)
        taken = replanner.runnable(within(room, sorted(useful, key=lambda u: u.size / u.noise)))
        while taken:  # a file may also take a few more bytes to describe another format
            widened = replanner.replanned(taken, samples._with_extremes)
            if self._max_bytes is None or _bytes_once_tied(widened) <= self._max_bytes:
                graph._become(widened)
                graph._notes += replanner.notes(taken)
                return True
            taken.pop()
        return False


def _bytes_once_tied(graph: Graph) -> float:
    """A table that smoothing has parted from its layer will be stored once again."""
    return planned_bytes(graph) - sum(map(weight_bytes, parted(graph)))


def within_size(request: Request, max_bytes: float, placed: Callable[[Request], Graph]) -> Request:
    """`request` or, if its model would be too large, one with narrower weights.

    Raises:
        FxqError: if even the narrowest would be.
    """
    for planner in _narrowing(request.planner):
        candidate = dataclasses.replace(request, planner=planner)
        if (least := planned_bytes(graph := placed(candidate))) <= max_bytes:
            return candidate
    in_float = sum(not layer.weight_quantizer for layer in all_layers(graph))
    raise FxqError(
        f"{graph.name} does not fit into {max_bytes / 1e6:g} MB. On the target {planner.backend.name!r} it takes at "
        f"least {math.ceil(least / 1e4) / 100:g} MB. Allow that much{', or keep fewer layers float' * bool(in_float)}."
    )


def _narrowing(planner: Planner) -> Iterator[Planner]:
    yield planner
    scheme = planner.scheme
    name = name_of(Scheme(dataclasses.replace(scheme.weights, bits=_NARROWEST, exponent_bits=0), scheme.activations))
    if scheme.weights.bits > _NARROWEST and not scheme.dynamic and offers(planner.backend, name):
        yield dataclasses.replace(planner, scheme=(scheme := planner.backend._scheme(name)))
    yield dataclasses.replace(planner, scheme=dataclasses.replace(scheme, edge_bits=_NARROWEST))


def check_size(graph: Graph, max_bytes: float) -> None:
    """Passes may add a little, such as the matrix of a rotation."""
    if (found := planned_bytes(graph)) > max_bytes:
        raise FxqError(
            f"After its passes {graph.name} takes {math.ceil(found / 1e4) / 100:g} MB, and not {max_bytes / 1e6:g}. "
            "Allow that much, or use effort='fast', whose passes add nothing."
        )
