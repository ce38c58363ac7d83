"""The one way to run a graph, or a stretch of it, on samples."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.deferred import Deferred
from fxq._support.precision import full_precision
from fxq._support.products import fast_linear
from fxq.errors import FxqError, first_line
from fxq.execution.batches import Batch
from fxq.ir import schema
from fxq.ir.graph import Graph
from fxq.ir.operators import RECURRENT
from fxq.ir.queries import locate
from fxq.ir.sums import exact_linear, summing_quantizer_nodes
from fxq.ir.views import Operation, Variable
from fxq.numerics.quantizers import ActivationQuantizer, Quantizer, WeightQuantizer

# Sees a value and its batch, and must not change the value.
Observer = Callable[[Tensor, Batch], object]
Observers = Mapping[Variable, Observer]

_aten = torch.ops.aten
_IN_PLACE: dict[Any, Any] = {
    _aten.add.Tensor: _aten.add_.Tensor,
    _aten.relu.default: _aten.relu_.default,
    _aten.clamp.default: _aten.clamp_.default,
    _aten.clamp.Tensor: _aten.clamp_.Tensor,
}
_NEVER_ALIAS = ("conv2d", "linear", "add", "relu", "clamp")
_MOST_BYTES_IN_A_STRETCH = 48 << 20


class Values(dict[Variable, Any]):
    """What a run holds for one batch. A parameter is fetched only when an operation asks for it."""

    def __missing__(self, parameter: Variable) -> Any:
        return parameter.value


Run = tuple[Values, Batch]


class Executor:
    """Runs a graph on its own device, in true float32, whatever the caller has switched on.

    Args:
        quantized: whether quantizers act, or the set of those that do. Without them, this is the float reference.
        stand_ins: functions that run in place of some operations.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        quantized: bool | Set[nn.Module] = False,
        stand_ins: Mapping[Operation, Callable[..., Any]] | None = None,
    ) -> None:
        self.graph, self.steps, self.quantized, self.stand_ins = graph, steps_of(graph), quantized, stand_ins or {}
        self._device, self._outputs = graph.device, list(graph.outputs.values())
        self._spent_after: dict[Operation, list[Variable]] = defaultdict(list)
        for variable, last in {variable: op for op in self.steps for variable in (*op.outputs, *op.inputs)}.items():
            self._spent_after[last] += [variable] * (not variable.is_output)
        self._overwritten = {op: aliases for op in self.steps if (aliases := _overwritable(op))}
        self._lent = {output for op in self.stand_ins for output in op.outputs}  # a stand-in may keep its result

    def __call__(self, batch: Batch, observers: Observers | None = None) -> list[Any]:
        """The graph's outputs."""
        [outputs] = self.run([batch], observers)
        return outputs

    def run(self, batches: Iterable[Batch], observers: Observers | None = None) -> Iterator[list[Any]]:
        """The outputs for each batch in turn. An observer sees the batches in turn too, but may be further on."""
        return self.finish_all(self._started(batches, observers), self.steps, observers)

    def observe(self, batches: Iterable[Batch], observers: Observers) -> None:
        """Runs only as far as they look."""
        observed = (index for index, op in enumerate(self.steps) if not observers.keys().isdisjoint(op.outputs))
        self.advance_all(self._started(batches, observers), self.steps[: max(observed, default=-1) + 1], observers)

    def start(self, batch: Batch, observers: Observers | None = None) -> Values:
        values = Values(zip(self.graph.inputs.values(), batch.inputs, strict=True))
        self.show(values, batch, observers or {})
        return values

    def show(self, values: Mapping[Variable, Any], batch: Batch, observers: Observers) -> None:
        """Let observers see values that are at hand."""
        with torch.no_grad(), full_precision(self._device):
            _show(values, batch, observers)

    def advance(
        self,
        values: Values,
        batch: Batch,
        steps: Sequence[Operation],
        observers: Observers | None = None,
        *,
        gradients: bool = False,
    ) -> Values:
        """Run `steps`, the next of `self.steps`. `values` then holds only what is still to be read."""
        observers = observers or {}
        kept = {*values, *observers, *self._lent}
        with torch.set_grad_enabled(gradients), full_precision(self._device):
            for op in steps:
                in_place = not gradients and op in self._overwritten and kept.isdisjoint(self._overwritten[op])
                values.update(results := self._results(op, values, batch, in_place))
                _show(results, batch, observers)
                for spent in self._spent_after[op]:
                    values.pop(spent, None)
        return values

    def advance_all(self, runs: Iterable[Run], steps: Sequence[Operation], observers: Observers | None = None) -> None:
        for _ in self._swept(runs, steps, observers):
            pass

    def finish_all(
        self, runs: Iterable[Run], steps: Sequence[Operation], observers: Observers | None = None
    ) -> Iterator[list[Any]]:
        """The outputs of each in turn, which together may be too large to hold."""
        return map(self._taken, self._swept(runs, steps, observers))

    def _started(self, batches: Iterable[Batch], observers: Observers | None) -> Iterator[Run]:
        return ((self.start(batch, observers), batch) for batch in (batch.to(self._device) for batch in batches))

    def _taken(self, values: Values) -> list[Any]:
        outputs = [values[output] for output in self._outputs]
        values.clear()
        return outputs

    def _swept(self, runs: Iterable[Run], steps: Sequence[Operation], observers: Observers | None) -> Iterator[Values]:
        """All go through one stretch before the next. So each weight is worked out once, and few are held."""
        *early, last = stretches(steps, self._bytes_worked_out)
        runs = list(runs) if early else runs
        for stretch in early:
            with self._holding_weights(stretch):
                for values, batch in runs:
                    self.advance(values, batch, stretch, observers)
        with self._holding_weights(last):
            yield from (self.advance(values, batch, last, observers) for values, batch in runs)

    def _bytes_worked_out(self, op: Operation) -> int:
        weights = (variable.value for variable in op.inputs if variable.is_parameter)
        return sum(weight.nbytes for weight in weights if self._rounds_weight(op) or isinstance(weight, Deferred))

    def _rounds_weight(self, op: Operation) -> bool:
        return isinstance(op.quantizer, WeightQuantizer) and self._acts(op.quantizer) and op not in self.stand_ins

    @contextmanager
    def _holding_weights(self, steps: Sequence[Operation]) -> Iterator[None]:
        nodes = [op for op in steps if self._rounds_weight(op) and op.inputs[0].is_parameter]
        try:
            with torch.no_grad():
                held = [node._operator(node.inputs[0].value) for node in nodes]  # its cache may be a weak one
            yield
            del held
        finally:
            for node in nodes:
                node._operator.release()

    def _acts(self, quantizer: object) -> bool:
        return self.quantized if isinstance(self.quantized, bool) else quantizer in self.quantized

    def _summing(self, op: Operation) -> list[Any]:
        """The two quantizers of a linear layer, if both act."""
        nodes = summing_quantizer_nodes(op) if self.quantized else []
        are_acting = all(self._acts(node.quantizer) and node not in self.stand_ins for node in nodes)
        return [node.quantizer for node in nodes if are_acting]

    def _results(self, op: Operation, values: Values, batch: Batch, in_place: bool) -> dict[Variable, Any]:
        args, kwargs = op._call(values.__getitem__)
        function = self.stand_ins.get(op) or op._operator
        if isinstance(function, Quantizer):
            if not self._acts(function):
                return op._results(args[0])
            function = function.in_place if in_place and isinstance(function, ActivationQuantizer) else function
        elif op._is_helper and op.type != "mul" and op not in self.stand_ins:
            function = _scale_and_shift
        elif op.type in RECURRENT and torch.is_grad_enabled():
            function = functools.partial(_differentiable_recurrence, function)
        elif in_place and _fits_into(*args, *kwargs.values()):
            function = _IN_PLACE.get(function, function)
        elif function is _aten.linear.default and (quantizers := self._summing(op)):
            function = functools.partial(exact_linear, *quantizers)
        # A quantized run keeps the simulation's kernels, since another order of summation would move some codes.
        elif function is _aten.linear.default and self.quantized is False:
            function = fast_linear
        function = function if op in self.stand_ins else batch.sparing(op, function)
        try:
            return op._results(function(*args, **kwargs))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            raise FxqError(
                f"A batch does not fit the model: {locate(op)} fails with {first_line(error)}. Check the data."
            ) from error


def together(*several: Observers) -> Observers:
    """All of them, for one run."""

    def each(variable: Variable) -> Observer:
        chosen = [observers[variable] for observers in several if variable in observers]
        return lambda values, batch: [observer(values, batch) for observer in chosen]

    return {variable: each(variable) for observers in several for variable in observers}


@contextmanager
def watching_randomness(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Yields a test of whether random numbers have been drawn inside. The generators are restored after."""
    devices = [device] if device.type == "cuda" else []

    def state() -> Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)])

    with torch.random.fork_rng(devices):
        before = state()
        yield lambda: not state().equal(before)


def steps_of(graph: Graph) -> list[Operation]:
    """The operations in order, but with the work on weights as late as it can be: just before their layer."""
    steps: dict[Operation, None] = {}
    for op in graph.operations.values():
        if not is_stored(op) or any(output.is_output for output in op.outputs):
            stored = {step for parent in op.parents if is_stored(parent) for step in (*parent.upstream(), parent)}
            steps |= dict.fromkeys([*sorted(stored), op])
    return list(steps)


def is_stored(op: Operation) -> bool:
    """Whether its result is the same for every batch."""
    return op.inputs[0].is_constant if op.type == "quantize" else all(output.is_constant for output in op.outputs)


def stretches(steps: Sequence[Operation], bytes_of: Callable[[Operation], int]) -> list[Sequence[Operation]]:
    """At least one. Each has few such bytes, or a single layer. The work on a weight stays with its layer."""
    starts, load, layer_start = [0], 0, 0
    for index, op in enumerate(steps):
        load += (added := bytes_of(op))
        if added and load > max(_MOST_BYTES_IN_A_STRETCH, added) and layer_start > starts[-1]:
            starts, load = [*starts, layer_start], added
        layer_start = layer_start if is_stored(op) else index + 1
    return [steps[start:stop] for start, stop in itertools.pairwise([*starts, len(steps)])]


def _show(values: Mapping[Variable, Any], batch: Batch, observers: Observers) -> None:
    for variable, value in values.items():
        if observer := observers.get(variable):
            observer(value, batch.at(variable))


def _overwritable(op: Operation) -> list[Variable]:
    """If it can work in place on a first input that nothing else reads: the variables that may share its memory."""
    if not (op._operator in _IN_PLACE or isinstance(op.quantizer, ActivationQuantizer)):
        return []
    aliases = op.inputs[:1]
    while (producer := aliases[-1].producer) and isinstance(producer.quantizer, ActivationQuantizer):
        aliases.append(producer.inputs[0])  # one that does not act passes it on
    is_private = all(variable.sole_consumer and variable.is_tensor for variable in aliases)
    is_alike = aliases[0].dtype == op.output.dtype
    return aliases if is_private and is_alike and producer and producer.type in _NEVER_ALIAS else []


def _fits_into(first: object, *others: object) -> bool:
    """Whether the result has the shape of `first`, whose axes may broadcast at some sizes and not at others."""
    shapes = (other.shape for other in others if isinstance(other, Tensor))
    return isinstance(first, Tensor) and all(_broadcasts_to(shape, first.shape) for shape in shapes)


def _broadcasts_to(shape: torch.Size, whole: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, wanted) for size, wanted in pairs)


def _scale_and_shift(input: Tensor, weight: Tensor, bias: Tensor, *_: object) -> Tensor:
    """A helper, which as a convolution would take several times as long."""
    return torch.addcmul(bias.view_as(weight[:, 0]), input, weight[:, 0])


def _differentiable_recurrence(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """cuDNN has a backward pass only in train mode, which without dropout computes the same."""
    return operator(**schema.by_name(operator, args, kwargs) | {"dropout": 0.0, "train": True})
