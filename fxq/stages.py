"""The stages of `fxq.quantize` that follow `trace` and `normalize`. Each changes a Graph in place.

`place` comes first and `calibrate` second. The others run one of the passes of `quantize` on a calibrated graph, from a
bounded sample of their batches. Unlike `quantize`, they keep the result without checking that it is better. They return
whether anything changed, and raise `FxqError` if the batches do not fit the graph.
"""

from collections.abc import Iterable
from typing import Any

from fxq._support.precision import without_autocast
from fxq._support.threads import exclusively
from fxq.api.targets import DEFAULT_TARGET, TargetLike, backend_for
from fxq.calibration.calibrator import calibrate
from fxq.calibration.reservoir import Reservoir
from fxq.execution.executor import Executor
from fxq.execution.sample import batches_from
from fxq.ir.float32 import compute_in_float32
from fxq.ir.graph import Graph
from fxq.passes.adaround import DEFAULT_STEPS, AdaRound
from fxq.passes.bias_correction import BiasCorrection
from fxq.passes.equalization import Equalization
from fxq.passes.gptq import Gptq, SequentialGptq
from fxq.passes.protocol import Pass, Samples, run_pass
from fxq.passes.smoothquant import SmoothQuant
from fxq.planning.overrides import Overrides, resolve_overrides
from fxq.planning.planner import Planner
from fxq.planning.schemes import Scheme

__all__ = ["place", "calibrate", "equalize", "smooth", "round_with_feedback", "correct_biases", "learn_rounding"]  # noqa: RUF022


@exclusively()
@without_autocast()
def place(
    graph: Graph,
    *,
    target: TargetLike = DEFAULT_TARGET,
    scheme: str | Scheme = "w8a8",
    overrides: Overrides | None = None,
) -> None:
    """Insert quantizers into a normalized graph, and write `graph.plan`. They have no scales until `calibrate`.

    Raises:
        FxqError: if the graph is quantized already, has nothing to quantize, or does not suit the target.
    """
    planner = Planner(backend := backend_for(target), backend._scheme(scheme))
    overridden = resolve_overrides(graph, overrides, backend)
    compute_in_float32(graph)
    planner.place(graph, planner.rewrite(graph, overridden))


def equalize(graph: Graph, batches: Iterable[Any]) -> bool:
    """Run "equalization": even out the channels of activations between layers, and give those new ranges."""
    return _run(Equalization(), graph, batches)


def smooth(graph: Graph, batches: Iterable[Any], *, centre: bool = True) -> bool:
    """Run "smoothquant": move outliers from the inputs of layers into their weights, and give those new ranges."""
    return _run(SmoothQuant(centre=centre), graph, batches)


def round_with_feedback(graph: Graph, batches: Iterable[Any], *, sequential: bool = False) -> bool:
    """Run "gptq" or "sequential-gptq": round so that each layer's output, not its weight, stays nearest to float."""
    return _run(SequentialGptq() if sequential else Gptq(), graph, batches)


def correct_biases(graph: Graph, batches: Iterable[Any]) -> bool:
    """Run "bias-correction": restore the mean of each output channel and, below 8 bits, its variance."""
    return _run(BiasCorrection(), graph, batches)


def learn_rounding(graph: Graph, batches: Iterable[Any], *, steps: int = DEFAULT_STEPS) -> bool:
    """Run "adaround": block by block, train the codes and scales for `steps` steps."""
    return _run(AdaRound(steps), graph, batches)


@exclusively()
@without_autocast()
def _run(work: Pass, graph: Graph, batches: Iterable[Any]) -> bool:
    if isinstance(batches, Samples):
        return run_pass(work, graph, batches)
    reservoir, executor, observers = Reservoir(), Executor(graph), work._calibration_observers(graph)
    for batch in batches_from(graph, batches):
        reservoir.add(graph, batch)
        if observers:  # ranges must see every batch
            executor(batch, observers)
    return run_pass(work, graph, Samples(reservoir.sample(graph).typical))
