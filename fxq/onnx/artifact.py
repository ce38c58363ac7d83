"""Checking an ONNX file: by ONNX's rules, and against the simulation.

Most files pass on their outputs. One in doubt is compared at each quantizer and then, if need be, at each operator.
"""

import dataclasses
import importlib.util
import tempfile
from collections.abc import Mapping, Sequence, Set
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir
from torch import nn

from fxq._support.memory import collect_garbage
from fxq.errors import FxqError, first_line
from fxq.execution.artifacts import WAY_OUT, Artifact, Session
from fxq.execution.batches import Batch, samples_in
from fxq.execution.comparing import Comparison, Run, compare
from fxq.execution.divergence import after_jumps
from fxq.execution.probes import simulated_probes
from fxq.execution.sample import resized
from fxq.ir.graph import Graph
from fxq.ir.pruning import with_outputs
from fxq.ir.queries import locate
from fxq.ir.views import Operation
from fxq.numerics.quantizers import BiasQuantizer, WeightQuantizer
from fxq.onnx import reading
from fxq.onnx.dialect import Dialect
from fxq.onnx.integer_outputs import dequantizing, output_grids
from fxq.onnx.onnx_file import with_interface
from fxq.onnx.onnx_model import build_model
from fxq.onnx.opsets import IR_VERSIONS
from fxq.onnx.taps import tapped_divergence

_EXACT_DB = 60.0
# A second look at a large file takes seconds. It is spared if the file is about as near the simulation as float is.
_LARGE_BYTES, _MARGIN_DB = 4 << 20, 3.0


class OnnxArtifact(Artifact):
    """The options of `write` are read from the file. Where `sizes` are known, it is held to those."""

    backend: Dialect
    float_options = {"format": "qdq"}  # noqa: RUF012

    def __init__(self, backend: Dialect, graph: Graph, path: Path, sizes: Mapping[str, int] | None = None) -> None:
        super().__init__(backend, graph, path)
        self._grids = output_grids(model := reading.read(path, graph))
        if (names := [str(value.name) for value in model.graph.outputs]) and set(names) <= set(graph.outputs):
            graph = with_outputs(graph, names)
        sizes = reading.fixed_sizes(model, graph) if sizes is None else sizes
        self.graph = with_interface(graph, backend, sizes, reading.other_float_type(model, graph))
        self._domains = {node.domain for node in model.graph.all_nodes()} - {""}
        self._writer = backend if self._domains else backend.in_standard_operators(graph)
        self._opset = min(model.opset_imports.get("", 0), max(IR_VERSIONS))
        self.is_for_toolchain = reading.is_annotated_float(model)

    @cached_property
    def model(self) -> ir.Model:
        """Read again, since it holds all the weights, and most files pass without it."""
        return reading.read(self.path)

    def check(self) -> str | None:
        has_runtime = importlib.util.find_spec("onnxruntime") is not None
        try:
            onnx.checker.check_model(self.path, full_check=not has_runtime)  # loading it checks the types too
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise FxqError(f"The file would not be valid ONNX: {first_line(error)}. {WAY_OUT}") from error
        if not has_runtime:
            return "install the 'onnxruntime' extra for that"
        collect_garbage(beside=self.graph)
        probes = simulated_probes(self.graph, self._acting(self.graph))
        try:
            run = dequantizing(self.backend.checking_session(self.path), self._grids)
        except Exception as error:  # a runtime's errors share no base class
            lacks_kernel = "NOT_IMPLEMENTED" in str(error) and not self.backend.runs_in_onnxruntime
            if lacks_kernel or self._domains - {"com.microsoft"}:
                return f"ONNX Runtime cannot stand in for its target ({first_line(error)})"
            raise FxqError(f"ONNX Runtime would not load the file: {self._explained(error)}. {WAY_OUT}") from error
        return self._probe(run, probes, self._judge)

    def fitted(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """Each counts for as much as before."""
        pairs = ((batch, resized(self.graph, batch.inputs, {})) for batch in batches)
        return [dataclasses.replace(new, weight=old.weight * samples_in(old) / samples_in(new)) for old, new in pairs]

    def compare(self, batches: Sequence[Batch]) -> Comparison:
        if not reading.has_codes(self.model) and any(op.quantizer for op in self.graph.operations.values()):
            raise FxqError(
                f"{self.path} is a float graph, which only its own toolchain quantizes. Verify one with format='qdq'."
            )
        comparison = compare(self.graph, self._in_floats(self.session), batches)
        if set(comparison.misshapen_outputs) == set(self.graph.outputs):
            raise FxqError(f"The outputs of {self.path} have other shapes than {self.graph.name}'s. Export it again.")
        return comparison

    def diagnose(self, comparison: Comparison) -> tuple[str | None, str | None]:
        if altered := reading.first_altered(self.model, self._written_again()):
            return altered, None
        open, session = self.session.precise or self.open, self.session
        precise = open(self.path) if session.precise else session  # type: ignore[call-arg]
        exact = comparison.of(self._in_floats(precise)) if session.precise else comparison
        # An NPU's arithmetic and float16 move many codes by a step. Their outputs alone are judged.
        if self.backend.is_as_built(self.model) and not (self.is_for_toolchain or self.backend._prefers_integers):
            plain = {
                value for value in self.graph.outputs.values() if not (value.producer and value.producer.quantizer)
            }
            batches, unjudged = [exact.batches[0], exact.worst_batch], plain | after_jumps(self.graph)
            if found := tapped_divergence(self.graph, self.model, open, batches, unjudged=unjudged):
                return found.tensor, None
        if (wrong := exact.wrong_output(precise.exact_db)) or not session.precise:
            return wrong, None
        spoilt = comparison.wrong_output(session.exact_db)
        return spoilt, spoilt and precise.title

    def _in_floats(self, session: Session) -> Run:
        return self._guarded(dequantizing(session, self._grids), "Export it again.")

    def _built(self, graph: Graph) -> ir.Model:
        return build_model(graph, self._writer, self._opset, has_qdq=not self.is_for_toolchain)[0]

    def _written_again(self) -> ir.Model:
        if self.backend.is_as_built(self.model):
            return self._built(self.graph)
        with tempfile.TemporaryDirectory() as folder:
            self._writer.write(self.graph, path := Path(folder, "fresh.onnx"), format="qdq", opset=self._opset)
            return ir.from_proto(onnx.load(path))

    def _acting(self, graph: Graph) -> bool | Set[nn.Module]:
        """A float graph with a side file holds rounded weights, and nothing else of quantization."""
        stored = {module for module in graph.modules() if isinstance(module, WeightQuantizer | BiasQuantizer)}
        return stored if self.is_for_toolchain else True

    def _judge(self, comparison: Comparison) -> None:
        is_large = sum(file.stat().st_size for file in self.path.parent.iterdir()) >= _LARGE_BYTES
        if comparison.is_near(_EXACT_DB, _MARGIN_DB if is_large else None):
            return
        # Only before a runtime's last changes, such as float16, can a fault be told from rounding.
        model = self.model if self.backend.is_as_built(self.model) else self._built(self.graph)
        [batch], open = comparison.batches, self.backend.checking_session
        if not (coarse := tapped_divergence(self.graph, model, open, [batch], acting=self._acting(self.graph))):
            return
        node, sizes = coarse.variable.producer, self._sizes(batch.inputs)
        if culprit := self._first_wrong_operator(batch, node):
            raise FxqError(f"The file would compute {locate(culprit)} wrongly, {sizes}. {WAY_OUT}")
        # Each operator is right by itself. So the runtime fuses some wrongly, or a tie fell the other way.
        if node and node.quantizer and coarse.variable not in after_jumps(self.graph):
            raise FxqError(
                f"The runtime would fuse {locate(next(iter(node.parents), node))} into a kernel that computes "
                f"something else, {sizes}. {WAY_OUT}"
            )

    def _first_wrong_operator(self, batch: Batch, last: Operation | None) -> Operation | None:
        """From another export, in which every value on the way to `last` is an output."""
        fork = self.graph._fork()
        fork._has_integer_outputs = False
        for op in (*last.upstream(), last) if last else ():
            for value in fork.operations[op.name].outputs if not op.quantizer else ():
                if value.is_tensor and not (value.is_constant or value.is_output or value.dtype.is_complex):
                    fork.mark_output(value, f"{value.name}/value")
        fork._adopt(self._writer._plan_for(self.graph))
        open, batches = self.backend.checking_session, [Batch.of(fork, batch.inputs)]
        found = tapped_divergence(fork, self._built(fork), open, batches, acting=self._acting(fork))
        wrong = found.variable.producer if found else None
        return wrong.parents[0] if wrong and wrong.quantizer and wrong.parents else wrong

    def _explained(self, error: Exception) -> str:
        """With the user's line, if the runtime names a node that it can be told from."""
        names = (node.name for node in self.model.graph if node.name and node.name in str(error))
        types = {name.removeprefix("node_").rstrip("_0123456789") for name in names}
        suspects = [op for op in self.graph.operations.values() if op.type in types]
        return f"{first_line(error)}; see {locate(suspects[0])}" if suspects else first_line(error)
