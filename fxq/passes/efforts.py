"""Which passes each effort tries, and the names that `passes=` takes."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from fxq.errors import FxqError, check_choice
from fxq.ir.graph import Graph
from fxq.passes.adaround import AdaRound
from fxq.passes.balancing import Together
from fxq.passes.bias_correction import BiasCorrection
from fxq.passes.equalization import Equalization
from fxq.passes.gptq import Gptq, SequentialGptq
from fxq.passes.mse import Mse, NarrowMse
from fxq.passes.protocol import Pass, Progress, Samples
from fxq.passes.rotation import Rotation
from fxq.passes.sixteen_bits import remedy
from fxq.passes.smoothquant import SmoothQuant
from fxq.passes.symmetric_blocks import packed_weights
from fxq.passes.weight_tying import WeightTying
from fxq.passes.widening import Widen
from fxq.planning.overrides import Overrides
from fxq.planning.planner import Planner

EFFORTS = ("fast", "balanced", "best")

Named = Mapping[str, Callable[[], Pass]]
_FOR_BOTH: Named = {kind.name: kind for kind in (Mse, Gptq, SequentialGptq, BiasCorrection, AdaRound)}
PASSES: Named = {**{kind.name: kind for kind in (Equalization, SmoothQuant, Rotation, WeightTying)}, **_FOR_BOTH}
# Training runs the user's layers, so no pass may rescale one for another's sake, or change the quantizers.
TRAINABLE_PASSES: Named = {SmoothQuant.name: functools.partial(SmoothQuant, fold=False), **_FOR_BOTH}

_RUINED_DB = 20.0
# Shares of the narrow weights: what the bytes of the zero points pay for, and what nears llama.cpp's Q4_K_M in size.
_WIDENED_FOR_ZERO_POINTS, _WIDENED_AT_BEST = 0.035, 0.2


def passes_of_effort(
    effort: str, ranges: str | None, steps: int | None, planner: Planner, overrides: Overrides | None
) -> list[Pass]:
    """Fresh ones, since a pass remembers what it has observed."""
    if effort == "fast":
        return []
    weights, is_best = planner.scheme.weights, effort == "best"
    has_narrow_blocks = weights.bits < 8 and weights.block is not None and not planner.scheme.activations
    return [
        Together([Equalization(clips=ranges != "minmax"), SmoothQuant()], ranges, weights.bits),
        *([Rotation(), _Widening(planner, overrides, is_best=is_best)] if has_narrow_blocks else []),
        *_rounding(effort, ranges, symmetric_blocks=has_narrow_blocks and not is_best),
        _Remedy(remedy(planner, overrides)),
        BiasCorrection(),
        *([AdaRound(steps)] if is_best else []),
        WeightTying(),
    ]


def trainable_passes_of_effort(effort: str, ranges: str | None, steps: int | None, planner: Planner) -> list[Pass]:
    if effort == "fast":
        return []
    return [
        Together([SmoothQuant(fold=False)], ranges, planner.scheme.weights.bits),
        *_rounding(effort, ranges, symmetric_blocks=False),
        BiasCorrection(),
        *([AdaRound(steps)] if effort == "best" else []),
    ]


def requested_passes(passes: Sequence[Pass | str], named: Named) -> list[Pass]:
    if not isinstance(passes, list | tuple) or not all(isinstance(entry, Pass | str) for entry in passes):
        raise FxqError(f"passes is a list of fxq.Pass instances or names, such as [Mine(), 'gptq'], not {passes!r}.")
    for name in (entry for entry in passes if isinstance(entry, str)):
        check_choice("pass" if named is PASSES else "pass for training", name, named)
    return [named[entry]() if isinstance(entry, str) else entry for entry in passes]


def _rounding(effort: str, ranges: str | None, *, symmetric_blocks: bool) -> list[Pass]:
    """Of activations and of weights. The larger error goes first, or it would drown the other pass's effect."""
    sequential = SequentialGptq(symmetric_blocks=symmetric_blocks)
    if ranges is not None:
        return [Gptq(), sequential]
    mse = Mse(also_if_balanced=effort == "best")
    return [NarrowMse(), Gptq(shares_run_with=mse), sequential, mse]


class _Widening(Widen):
    _changes_floats, _credit = True, math.inf

    def __init__(self, planner: Planner, overrides: Overrides | None, *, is_best: bool) -> None:
        super().__init__(planner, overrides, _WIDENED_AT_BEST if is_best else _WIDENED_FOR_ZERO_POINTS)
        self._is_best = is_best

    def applies(self, progress: Progress) -> bool:
        return self._is_best or bool(packed_weights(progress.graph))


class _Remedy(Pass):
    _changes_floats, _least_gain = True, 1.0

    def __init__(self, inner: Pass) -> None:
        self._inner = inner

    @property
    def name(self) -> str:
        return self._inner.name

    def applies(self, progress: Progress) -> bool:
        """At fewer bits, the user has asked for the error."""
        return progress.sqnr < _RUINED_DB and not progress.is_narrow

    def apply(self, graph: Graph, samples: Samples) -> bool | None:
        return self._inner.apply(graph, samples)
