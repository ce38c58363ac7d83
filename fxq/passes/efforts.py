"""Which passes each effort tries."""

from collections.abc import Callable, Sequence

from fxq.errors import FxqError, check_choice
from fxq.passes.adaround import DEFAULT_STEPS, AdaRound
from fxq.passes.balancing import Together
from fxq.passes.bias_correction import CorrectBiases
from fxq.passes.centring import centrable
from fxq.passes.clipping import ClipRanges
from fxq.passes.equalization import Equalize
from fxq.passes.gptq import Gptq
from fxq.passes.protocol import Pass
from fxq.passes.rotation import Rotate
from fxq.passes.sixteen_bits import remedy
from fxq.passes.smoothquant import SmoothQuant
from fxq.passes.trials import Step, Trials
from fxq.passes.tying import Tie, parted
from fxq.passes.widening import Widen
from fxq.planning.overrides import Overrides
from fxq.planning.planner import Planner

EFFORTS = ("fast", "balanced", "best")

# Until weights are rounded with care, their error hides what a pass does for activations. Such a pass is judged
# together with the rounding, unless by itself it loses more than this many dB.
# Of the error of 8-bit weights, which chance moves by a few dB, GPTQ leaves little.
_CREDIT, _CREDIT_AT_8_BITS = 1.5, 4.0
_RUINED_DB = 20.0
_PRICE_OF_ONE_TABLE = 0.5  # the dB that it may cost to store tied weights once
# Shares of the narrow weights: what the bytes of the zero points pay for, and what nears llama.cpp's Q4_K_M in size.
_WIDENED_FOR_ZERO_POINTS, _WIDENED_AT_BEST = 0.035, 0.2


def steps_of_effort(
    effort: str,
    ranges: str | None,
    steps: int | None,
    planner: Planner,
    overrides: Overrides | None,
    for_training: bool,
) -> list[Step]:
    """Training leaves out what rescales one layer's weights for another's sake, or changes the quantizers."""
    weights = planner.scheme.weights
    has_narrow_blocks = (
        weights.bits < 8 and weights.block is not None and not (planner.scheme.activations or for_training)
    )
    parts = [SmoothQuant(fold=False)] if for_training else [Equalize(clips=ranges != "minmax"), SmoothQuant()]
    balancing = Together(parts, ranges)

    # The larger error goes first, or it would drown the other pass's effect.
    def clips_first(trials: Trials) -> bool:
        return ranges is None and trials.has_narrow_activations

    # At 8 bits, a tensor whose channels are balanced has few outliers left that would be worth clipping.
    def clips_last(trials: Trials) -> bool:
        return ranges is None and not clips_first(trials) and (effort == "best" or trials.rescaled_share() < 0.5)

    late_clipping = Step(ClipRanges(), clips_last)
    balanced = [
        Step(balancing, samples=None, credit=_CREDIT if weights.bits < 8 else _CREDIT_AT_8_BITS, rescales=True),
        # By itself, rotation harms: it spreads the rounding error onto loud inputs, from which GPTQ then takes it.
        Step(Rotate(), lambda trials: has_narrow_blocks, prepares=True, rescales=True),
        Step(
            Widen(planner, overrides, _WIDENED_AT_BEST if effort == "best" else _WIDENED_FOR_ZERO_POINTS),
            lambda trials: has_narrow_blocks and (effort == "best" or centrable(trials.latest.graph)),
            prepares=True,
            rescales=True,
        ),
        Step(ClipRanges(), clips_first, credit=_CREDIT),
        Step(Gptq(), _may_prefer_plain_gptq, serves=late_clipping),
        Step(Gptq(sequential=True, centres=has_narrow_blocks and effort != "best"), lambda trials: trials.is_narrow),
        late_clipping,
        Step(
            remedy(planner, overrides),
            lambda trials: not for_training and _is_ruined(trials),
            least_gain=1.0,
            rescales=True,
        ),
        Step(CorrectBiases(), _may_have_biased_outputs, samples=(32, 128)),
    ]
    learning = Step(AdaRound(steps or DEFAULT_STEPS), samples=None)
    tying = Step(
        Tie(), lambda trials: not for_training and parted(trials.latest.graph), least_gain=-_PRICE_OF_ONE_TABLE
    )
    return {"fast": [], "balanced": [*balanced, tying], "best": [*balanced, learning, tying]}[effort]


def requested_steps(passes: Sequence[Pass | str], *, for_training: bool) -> list[Step]:
    named: dict[str, Callable[[], Pass]] = {
        **({} if for_training else {"equalization": Equalize, "rotation": Rotate}),
        "smoothquant": lambda: SmoothQuant(fold=not for_training),
        "mse": ClipRanges,
        "gptq": Gptq,
        "sequential-gptq": lambda: Gptq(sequential=True),
        "bias-correction": CorrectBiases,
        "adaround": AdaRound,
    }
    if not isinstance(passes, list | tuple) or not all(isinstance(own, Pass | str) for own in passes):
        raise FxqError(f"passes is a list of fxq.Pass instances or names, such as [Mine(), 'gptq'], not {passes!r}.")
    for name in (own for own in passes if isinstance(own, str)):
        check_choice("pass for training" if for_training else "pass", name, named)
    works = (named[own]() if isinstance(own, str) else own for own in passes)
    return [Step(work, samples=None, rescales=True, is_requested=True) for work in works]


def _is_ruined(trials: Trials) -> bool:
    """At fewer bits, the user has asked for the error."""
    return trials.latest.sqnr < _RUINED_DB and not trials.is_narrow


def _may_prefer_plain_gptq(trials: Trials) -> bool:
    """Making up for earlier layers shrinks the signal. A transformer's norms restore it, but a CNN has none left."""
    return not trials.is_narrow or any(layer.kind == "conv" for layer in trials.layers)


def _may_have_biased_outputs(trials: Trials) -> bool:
    """GPTQ leaves no error in the mean of a wide layer, but a depthwise filter has too few weights for that."""
    return trials.is_narrow or any(layer.is_depthwise for layer in trials.layers) or "GPTQ" not in trials.best.steps
