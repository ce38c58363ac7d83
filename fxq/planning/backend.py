"""All that fxq knows of one runtime."""

import dataclasses
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fxq.errors import FxqError
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer
from fxq.ir.plan import Plan
from fxq.ir.views import Operation
from fxq.planning.costs import Costs
from fxq.planning.kernels import NO_KERNEL, Kernel, Match, Operands, PlainKernel
from fxq.planning.matching import Quantizers, choose_kernels, untouched
from fxq.planning.schemes import Scheme, name_of, named_scheme, nearest_name, widths
from fxq.planning.sizes import Sizes
from fxq.rewrite import channel_constants
from fxq.rewrite.pattern import Rule

Schemes = Mapping[Operation, Scheme | None]  # None stands for float


class Backend(ABC):
    """What a runtime computes, how to write a file for it, and how to run that. Pass an instance as `target=`.

    A subclass sets `name` and `kernels`, and defines `write` and `open`.

    Attributes:
        name: what summaries and saved files call it.
        kernels: all that it computes, in the order in which they are tried. With `Kernel.FLOAT` among them, it runs
            any other operation in float. Without, a model that has such an operation is refused.
    """

    name: str
    kernels: Sequence[Kernel]
    costs = Costs()

    def rewrites(self, graph: Graph, schemes: Schemes) -> Sequence[Rule]:
        """Rules that spell operators as the kernels take them. Each sweeps the graph once, before kernels are chosen.

        Args:
            schemes: the one that each operation of `graph` is to have, or None for float.
        """
        return ()

    @abstractmethod
    def write(self, graph: Graph, path: Path, **options: Any) -> None:
        """Write a quantized graph as its `plan` says, and leave the graph as it is.

        `path` is a scratch file, or an empty folder if the user named one. Files that are written beside it are kept
        too. The keyword parameters of a subclass's method are the options that `export` takes.
        """

    @abstractmethod
    def open(self, path: Path) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
        """Load a file into the runtime. The result maps a list of the graph's inputs to one of its float outputs."""

    # What only the built-in ones know of their files.

    _file_format = _status = ""  # as `fxq targets` prints them. A back end with the first takes no folder, unless:
    _writes_folder = False  # whatever the path looks like
    _suffix = ""  # by which the command line knows a file that it may replace
    # Without a graph, the runtime runs the architecture's own code. So every change must fold into the model's own
    # tensors: no operation is added or removed, no unit copied, no bias added and no weight untied.
    _holds_graph = True
    _packs_weights = True  # whether even its integer kernels' 4-bit weights are stored two to a byte
    _side_files_of: Callable[[Path], Iterable[Path]] | None = None  # those that the file at a path lists

    def _check_model(self, model: Any) -> None:  # noqa: B027
        """Before work is spent, refuse a model that it cannot write."""

    def _output_files(self, path: Path, options: Mapping[str, Any]) -> list[Path]:
        """All that `write` may create. It may refuse options, before work is spent."""
        return [path]

    def _artifact(self, graph: Graph, path: Path, options: Mapping[str, Any] | None) -> Any:
        """An `Artifact` that can look into the file, or None. `options` are those of `write`, if they are known."""
        return None

    # What the allocator goes by.

    _sizes = Sizes()
    _weight_widths: Sequence[int] = (8,)  # the bits to which it raises narrow weights, one step after another
    _merges_siblings = True  # whether linear layers with one input, as query, key and value, must have one format

    def _fused_set(self, layer: Layer) -> Hashable:
        """Equal for layers that the runtime fuses whatever their formats are, and that must so have one scheme."""
        return layer

    def _metadata_bytes(self, model: Any, graph: Graph) -> float:
        """What its file holds of the user's model beside that graph of it, such as a configuration or a tokenizer."""
        return 0

    # The formats that it offers. By default, they are those that its kernels list.

    def _scheme_names(self) -> Collection[str] | None:
        """None stands for any."""
        return self._offered().keys() or None

    def _named_scheme(self, name: str) -> Scheme:
        return self._offered().get(name) or named_scheme(name)

    def _accepts(self, scheme: Scheme) -> bool:
        """For one that the user has spelled out, and that has an offered name."""
        listed = [kernel.schemes for kernel in self._quantized_kernels]
        return not all(listed) or any(Operands.of(scheme) in map(Operands.of, schemes) for schemes in listed)

    def _widened(self, scheme: Scheme, bits: int) -> Scheme:
        """`scheme` with at least so many bits, if all the kernels that take it have such a one too."""
        takers = [kernel for kernel in self._quantized_kernels if not kernel._declines(Operands.of(scheme))]
        wide = (other for other in _at_least(scheme, self._offered().values()) if min(widths(other)) >= bits)
        shared = (other for other in wide if all(_at_least(other, k.schemes) for k in takers if k.schemes))
        return next(shared, scheme) if min(widths(scheme)) < bits else scheme

    def _fit(self, layer: Layer, scheme: Scheme) -> Scheme | str:
        """The formats that a layer takes when `scheme` is asked for, or why it stays float.

        Where no kernel takes those, it gets the narrowest that one lists, with no fewer bits.
        """
        reason, listed = None, [other for kernel in self._quantized_kernels for other in kernel.schemes]
        for candidate in (scheme, *_at_least(scheme, listed)):
            if candidate.weights.block and layer.kind not in ("linear", "embedding"):
                reason = reason or "only linear layers and embeddings take blocks"
                continue
            for kernel in self._quantized_kernels:
                for root in kernel.pattern._roots_over(layer.op):
                    for found in kernel._matches(root, _Request(Operands.of(candidate))):
                        if isinstance(found, str):
                            reason = reason or f"{kernel.name} declines: {found}"
                        elif layer.op in found.operations:
                            return candidate
        return reason or NO_KERNEL

    def _spared(self, graph: Graph) -> set[Operation]:
        """The operations that its rewrites must leave alone."""
        return set()

    def _as_data(self) -> dict[str, Any]:
        """What a saved file holds of it, which is never code."""
        return {"backend": self.name}

    # What follows from the above

    def _scheme(self, choice: str | Scheme) -> Scheme:
        """A scheme in its formats, or a refusal that names the nearest it has."""
        scheme = choice if isinstance(choice, Scheme) else self._named_scheme(choice)
        name, names = name_of(scheme), self._scheme_names()
        if names is not None and name not in names:
            raise FxqError(
                f"The target {self.name!r} cannot run {name}. The nearest that it can is "
                f"{nearest_name(name, names)!r}; it has {', '.join(names)}."
            )
        if scheme is choice and names is not None and not self._accepts(scheme):
            offered = self._named_scheme(name)
            raise FxqError(
                f"The target {self.name!r} needs weights {offered.weights} and activations "
                f"{offered.activations or 'float'}. Use scheme={name!r}."
            )
        return scheme

    @property
    def _skipped_rules(self) -> Collection[str]:
        """Of normalization. The architecture's code would apply a constant again that a layer had absorbed."""
        return () if self._holds_graph else {rule.name for rule in channel_constants.RULES}

    @property
    def _quantized_kernels(self) -> list[Kernel]:
        return [kernel for kernel in self.kernels if not isinstance(kernel, PlainKernel)]

    @property
    def _has_float(self) -> bool:
        return any(kernel.name == Kernel.FLOAT.name for kernel in self.kernels)

    @property
    def _prefers_integers(self) -> bool:
        """Whether every operator belongs on integers, as on an NPU, with more bits as the remedy for error."""
        return any(kernel._has_one_width for kernel in self.kernels)

    @property
    def _most_bits(self) -> int:
        return max((kernel._most_bits for kernel in self._quantized_kernels), default=8)

    def _plan_for(self, graph: Graph) -> Plan[Any]:
        """The graph's plan or, if that is for another back end, what these kernels make of its quantizers."""
        plan = graph.plan
        return plan if plan and plan.backend == self else self._revised(graph, plan or Plan(None, {}))

    def _revised(self, graph: Graph, plan: Plan[Any]) -> Plan[Any]:
        """After an edit. What is float by decision stays so, and untouched operations keep this back end's kernels."""
        kernels = self._quantized_kernels
        kept = untouched(graph, kernels, plan) if plan.backend == self else {}
        choices = choose_kernels(graph, kernels, Quantizers(), plan.pinned, kept)
        return dataclasses.replace(plan, backend=self, choices=choices)

    def _offered(self) -> dict[str, Scheme]:
        """By name, the first that a kernel lists. One that lists none stands for integers of its `bits`."""
        kernels = self._quantized_kernels
        listed = [scheme for kernel in kernels for scheme in kernel.schemes]
        for bits in (kernel._most_bits for kernel in kernels if not kernel.schemes):
            listed += [named_scheme(f"w{w}a{a}") for w in (4, 8) for a in (8, 16) if max(w, a) <= bits]
            listed.append(named_scheme(f"w{bits}a{bits}"))
        return {name: next(s for s in listed if name_of(s) == name) for name in map(name_of, listed)}


def _at_least(scheme: Scheme, others: Iterable[Scheme]) -> list[Scheme]:
    """Those of its kind that have no fewer bits, from narrow to wide."""

    def kind(scheme: Scheme) -> tuple[bool, ...]:
        return scheme.activations is None, scheme.dynamic, scheme.weights.element.is_uniform

    alike = (other for other in others if kind(other) == kind(scheme))
    return sorted((other for other in alike if all(map(operator.ge, widths(other), widths(scheme)))), key=widths)


@dataclass(frozen=True)
class _Request:
    """The situation of a layer whose neighbours are not yet known."""

    asked: Operands

    def operands(self, layer: Layer) -> Operands:
        return self.asked

    def wants_integers(self, match: Match) -> bool:
        return True


def check_backend(backend: Backend) -> None:
    """Raise `FxqError` unless a user's subclass is complete."""
    kernels, kind = getattr(backend, "kernels", None), type(backend).__name__
    if not isinstance(getattr(backend, "name", None), str):
        raise FxqError(f"The back end {kind} has no name. Give it one, such as name = 'my-chip'.")
    if not isinstance(kernels, list | tuple) or not all(isinstance(kernel, Kernel) for kernel in kernels):
        raise FxqError(f"The kernels of {kind} are a list, such as [Kernel('dense', Pattern('linear')), Kernel.FLOAT].")
    names = [kernel.name for kernel in kernels]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise FxqError(f"The target {backend.name!r} has two kernels named {repeated[0]!r}. Rename one.")
