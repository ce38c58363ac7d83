"""Which passes each effort tries, and the names that `passes=` takes."""

import functools
from collections.abc import Callable, Mapping, Sequence

from fxq.errors import FxqError, check_choice
from fxq.passes.adaround import AdaRound
from fxq.passes.balancing import Together
from fxq.passes.bias_correction import BiasCorrection
from fxq.passes.channel_scaling import ChannelScaling
from fxq.passes.equalization import Equalization
from fxq.passes.gptq import Gptq, SequentialGptq
from fxq.passes.mse import Mse, NarrowMse
from fxq.passes.protocol import Pass
from fxq.passes.replanning import Request
from fxq.passes.rotation import Rotation
from fxq.passes.size_budget import MixedPrecision
from fxq.passes.smoothquant import SmoothQuant
from fxq.passes.weight_tying import WeightTying

EFFORTS = ("fast", "balanced", "best")

Named = Mapping[str, Callable[[], Pass]]
_FOR_BOTH: Named = {kind.name: kind for kind in (Mse, Gptq, SequentialGptq, BiasCorrection, AdaRound)}
_TRANSFORMING = Equalization, SmoothQuant, Rotation, ChannelScaling, WeightTying
PASSES: Named = {**{kind.name: kind for kind in _TRANSFORMING}, **_FOR_BOTH}
# Training runs the user's layers, so no pass may rescale one for another's sake.
TRAINABLE_PASSES: Named = {SmoothQuant.name: functools.partial(SmoothQuant, fold=False), **_FOR_BOTH}


def passes_of_effort(
    effort: str, ranges: str | None, steps: int | None, request: Request, max_bytes: float | None
) -> list[Pass]:
    """Fresh ones, since a pass remembers what it has observed."""
    if effort == "fast":
        return [] if max_bytes is None else [MixedPrecision(request, max_bytes, is_last=True)]
    weights, is_best = request.planner.scheme.weights, effort == "best"
    has_narrow_blocks = weights.bits < 8 and weights.block is not None and not request.planner.scheme.activations
    # A checkpoint stores the zero points of its format, whatever they are.
    symmetric_blocks = has_narrow_blocks and not is_best and request.planner.backend._holds_graph
    # Without a graph, these are all that can be done for activations whose ranges are not calibrated.
    folds = not request.planner.backend._holds_graph and (has_narrow_blocks or request.planner.scheme.dynamic)
    return [
        Together([Equalization(clips=ranges != "minmax"), SmoothQuant()], ranges, weights.bits),
        *([Rotation()] if has_narrow_blocks or folds else []),
        *([ChannelScaling()] if folds else []),
        *([MixedPrecision(request, max_bytes, is_last=False)] if symmetric_blocks or max_bytes else []),
        *_rounding(effort, ranges, symmetric_blocks=symmetric_blocks),
        BiasCorrection(),
        *([AdaRound(steps)] if is_best else []),
        WeightTying(),
    ]


def trainable_passes_of_effort(
    effort: str, ranges: str | None, steps: int | None, request: Request, max_bytes: float | None
) -> list[Pass]:
    mixing = [] if max_bytes is None else [MixedPrecision(request, max_bytes, is_last=True)]
    if effort == "fast":
        return [*mixing]
    return [
        Together([SmoothQuant(fold=False)], ranges, request.planner.scheme.weights.bits),
        *mixing,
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
