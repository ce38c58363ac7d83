"""Passes that even out the channels of activations, from a profile of each."""

import functools
from abc import abstractmethod
from collections.abc import Sequence

from fxq._support.progress import track
from fxq.calibration.calibrator import recalibrate
from fxq.execution.executor import Executor, Observers
from fxq.ir.graph import Graph
from fxq.ir.views import Variable
from fxq.passes.channels import Channels
from fxq.passes.profiling import ChannelRecorder
from fxq.passes.protocol import Pass, Samples


class Balancing(Pass):
    """Sets new ranges on the quantizers that it touches.

    If it has observed the calibration of the graph, or of the one that this is a copy of, it need not run it again.
    """

    _samples, _changes_floats = None, True

    def __init__(self) -> None:
        self._recorders: dict[str, ChannelRecorder] = {}

    @abstractmethod
    def axes(self, graph: Graph) -> dict[Variable, int]:
        """The variables to profile, each with its channel axis."""

    @abstractmethod
    def balance(self, graph: Graph, profiles: dict[Variable, Channels], samples: Samples) -> bool:
        """Returns whether anything changed. `profiles` is kept up to date, for the next pass."""

    def apply(self, graph: Graph, samples: Samples) -> bool:
        axes = self.axes(graph)
        if any(variable.name not in self._recorders for variable in axes):
            self._recorders = {}
            observers = self._calibration_observers(graph)
            Executor(graph).observe(track(samples._with_extremes, "Profiling channels"), observers)
        profiles = {v: self._recorders[v.name].channels(v.shape[axis], graph.device) for v, axis in axes.items()}
        self._recorders = {}
        return self.balance(graph, profiles, samples)

    def _calibration_observers(self, graph: Graph) -> Observers:
        """They go on from those of an earlier capture, whose names may differ but not their order."""
        axes, earlier = self.axes(graph), list(self._recorders.values())
        recorders = earlier if len(earlier) == len(axes) else [ChannelRecorder() for _ in axes]
        self._recorders = {variable.name: recorder for variable, recorder in zip(axes, recorders, strict=True)}
        return {v: functools.partial(self._recorders[v.name].add, axis) for v, axis in axes.items()}


class Together(Balancing):
    """Several, from one profile. Then it restores the method of `ranges` that the user chose, if that clips."""

    def __init__(self, parts: Sequence[Balancing], ranges: str | None, weight_bits: int) -> None:
        super().__init__()
        self._parts, self._ranges, self._active = parts, ranges, list[str]()
        # Until weights are rounded with care, their error hides what is done for activations. Of the error of 8-bit
        # weights, which chance moves by a few dB, GPTQ leaves little.
        self._credit = 1.5 if weight_bits < 8 else 4.0

    @property
    def name(self) -> str:
        return ", ".join(self._active)

    def axes(self, graph: Graph) -> dict[Variable, int]:
        return {variable: axis for part in reversed(self._parts) for variable, axis in part.axes(graph).items()}

    def balance(self, graph: Graph, profiles: dict[Variable, Channels], samples: Samples) -> bool:
        for part in self._parts:
            graph._adopt(graph.plan)  # as the part before has left it
            if part.balance(graph, profiles, samples):
                self._active.append(part.name)
        if self._active and self._ranges not in (None, "minmax"):
            recalibrate(graph, samples._with_extremes, str(self._ranges))
        return bool(self._active)
