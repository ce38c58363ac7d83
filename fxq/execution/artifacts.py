"""What a back end has written, beside the graph that it came from. `export` checks one, and `verify` measures one."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxq.errors import FxqError, first_line
from fxq.execution.batches import Batch
from fxq.execution.comparing import Comparison, Run, compare
from fxq.execution.probes import Probes, simulated_probes
from fxq.ir.graph import Graph
from fxq.planning.backend import Backend

WAY_OUT = "Nothing was written. Spell that step with other operators or, to keep the file anyway, pass check=False."
FLOAT16_DB = 45.0  # beyond this, that type's own rounding decides


class Session:
    """A file in its runtime. `Backend.open` may return a subclass, to tell more than a plain function can."""

    title: str
    exact_db = FLOAT16_DB  # beyond this, its own arithmetic decides
    has_real_speed = True  # unlike a simulator, or another runtime that stands in
    keeps_shapes = True
    tokens_per_second: float | None = None  # so far, if it generates
    precise: "type[Session] | None" = None  # the same runtime, if its defaults give up accuracy for speed

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def kernels(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        """By type, the operators that run on integers, and the convolutions and matrix products that do not."""
        return {}, {}

    def fallbacks(self) -> list[str]:
        """What an accelerator leaves to the CPU, or a delegate to slower kernels."""
        return []


class _Function(Session):
    def __init__(self, title: str, run: Run) -> None:
        self.title, self._run = title, run

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if not isinstance(outputs := self._run([tensor.to("cpu", copy=True) for tensor in inputs]), list | tuple):
            raise TypeError(f"its outputs are a list, not a {type(outputs).__name__}")
        return [torch.as_tensor(output).clone() for output in outputs]  # a runtime may reuse its buffers


class Artifact:
    """This one needs only `Backend.open`. A back end that can look into its files has a subclass.

    Attributes:
        graph: with the sizes and types that the file takes.
        payload: what counts as its size.
    """

    is_for_toolchain = False  # whether it is a float graph, whose side files tell another tool how to quantize it
    most_samples: int | None = None  # that are worth running
    float_options: Mapping[str, Any] = {}  # with which `write` gives a float form to time

    def __init__(self, backend: Backend, graph: Graph, path: Path) -> None:
        if not path.exists():
            raise FxqError(f"There is no file {path}. Write it with `export` first.")
        self.backend, self.graph, self.path, self.payload = backend, graph, path, path

    @cached_property
    def session(self) -> Session:
        return self.open(self.path)

    def open(self, path: Path) -> Session:
        try:
            opened = self.backend.open(path)
        except FxqError:
            raise
        except Exception as error:  # a runtime's errors share no base class
            raise FxqError(f"{self.backend.name} cannot open {path.name}: {first_line(error)}.") from error
        return opened if isinstance(opened, Session) else _Function(self.backend.name, opened)

    def check(self) -> str | None:
        """Raise `FxqError` for a wrong file. Returns why it could not be run, if so."""

        def judge(comparison: Comparison) -> None:
            if output := self._misshapen_output(comparison) or comparison.differing_output(self.session.exact_db):
                raise FxqError(
                    f"{self.session.title} would compute {output!r} wrongly ({comparison.agreement:.1f} dB from the "
                    f"simulation), {self._sizes(comparison.batches[0].inputs)}. {WAY_OUT}"
                )

        probes = simulated_probes(self.graph)
        return self._probe(self.session, probes, judge)

    def fitted(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """As the file takes them."""
        return batches

    def compare(self, batches: Sequence[Batch]) -> Comparison:
        return compare(self.graph, self._guarded(self.session, "Export it again."), batches)

    def diagnose(self, comparison: Comparison) -> tuple[str | None, str | None]:
        """The first tensor that is wrong, if any, and the runtime's settings in which it is right, if any."""
        return self._misshapen_output(comparison) or comparison.wrong_output(self.session.exact_db), None

    def _misshapen_output(self, comparison: Comparison) -> str | None:
        return next(iter(comparison.misshapen_outputs), None) if self.session.keeps_shapes else None

    def _probe(self, run: Run, probes: Probes, judge: Callable[[Comparison], None]) -> str | None:
        """Returns why the file cannot be judged, if so."""
        for batch, simulated in probes.results:
            comparison = compare(self.graph, self._guarded(run, WAY_OUT), [batch], [simulated])
            if not probes.obstacle:
                judge(comparison)
        return probes.obstacle

    def _guarded(self, run: Run, way_out: str) -> Run:
        def guarded(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
            try:
                if len(outputs := run(inputs)) != len(self.graph.outputs):
                    raise ValueError(f"it gives {len(outputs)} outputs, and the model {len(self.graph.outputs)}")
            except Exception as error:  # a runtime's errors share no base class
                raise FxqError(f"The file fails {self._sizes(inputs)}: {self._explained(error)}. {way_out}") from error
            return outputs

        return guarded

    def _explained(self, error: Exception) -> str:
        return first_line(error)

    def _sizes(self, inputs: Sequence[Tensor]) -> str:
        pairs = zip(self.graph.inputs, inputs, strict=True)
        return "for " + ", ".join(f"{name}{list(tensor.shape)}" for name, tensor in pairs)
