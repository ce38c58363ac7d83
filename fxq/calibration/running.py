"""Running a graph, in float or quantized, while watching its values."""

from collections.abc import Callable, Mapping, Set
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxq._support.precision import full_precision
from fxq.calibration.feeds import Feed
from fxq.errors import FxqError, first_line
from fxq.ir import wiring
from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Variable, locate
from fxq.numerics.quantizers import WeightQuantizer

# Sees a value and its batch. A tensor that it returns takes the value's place.
Watcher = Callable[[Tensor, Feed], Tensor | None]

_aten = torch.ops.aten
_IN_PLACE: dict[Any, Any] = {
    _aten.relu.default: _aten.relu_.default,
    _aten.clamp.default: _aten.clamp_.default,
    _aten.clamp.Tensor: _aten.clamp_.Tensor,
}
_NEVER_ALIAS = (_aten.conv2d.default, _aten.linear.default, _aten.add.Tensor)
# With AVX-512, a large product is faster as a convolution: that runs in oneDNN, and MKL uses narrower vectors on AMD.
_PREFERS_CONVOLUTION = torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEWEST_ROWS, _FEWEST_WEIGHTS = 128, 1 << 18


class Runner(fx.Interpreter):
    """Calls a graph on feeds. Unless `quantized`, it passes over the quantizers and so gives the float reference.

    `quantized` may also be the set of those quantizers that are to act. With `overwrites`, activation
    functions work in place, so a watcher must copy what it keeps.
    """

    def __init__(
        self,
        graph: Graph,
        watchers: Mapping[Any, Watcher] | None = None,
        *,
        quantized: bool | Set[nn.Module] = False,
        overwrites: bool = True,
    ) -> None:
        super().__init__(graph._compiled())
        self.extra_traceback = False
        self._owner, self._device, self.quantized = graph, graph.device, quantized
        self._watchers = _by_node(watchers)
        self._guests: dict[fx.Node, Watcher] = {}
        self._overwriting = set(filter(_may_overwrite_input, self.graph.nodes)) if overwrites else set()

    def __call__(self, feed: Feed, guests: Mapping[Variable, Watcher] | None = None) -> list[Any]:
        """`guests` watch this one call for another step, and replace nothing."""
        self._feed, self._guests = feed.to(self._device), _by_node(guests)
        try:
            with torch.no_grad(), full_precision(self._device):
                return list(self.run(*self._feed.inputs, enable_io_processing=False))
        finally:
            self.env = {}

    def run_node(self, n: fx.Node) -> Any:
        try:
            if n in self._overwriting:
                value = _IN_PLACE[n.target](*self.fetch_args_kwargs_from_env(n)[0])
            else:
                value = super().run_node(n)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            place = locate(Operation(self._owner, n)) if wiring.is_operation(n) else n.name
            raise FxqError(
                f"A batch does not fit the model: {place} fails with {first_line(error)}. Check the data."
            ) from error
        if n in self._guests:
            self._guests[n](value, self._feed)
        replacement = self._watchers[n](value, self._feed) if n in self._watchers else None
        return value if replacement is None else replacement

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A quantized run keeps the simulation's kernels, since another order of summation would move some codes.
        if target is _aten.linear.default and self.quantized is False and _is_faster_as_convolution(*args, **kwargs):
            return _linear_as_convolution(*args, **kwargs)
        return super().call_function(target, args, kwargs)

    def call_module(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        quantizer = self.fetch_attr(target)
        acts = self.quantized if isinstance(self.quantized, bool) else quantizer in self.quantized
        return quantizer(*args) if acts else args[0]


def _by_node(watchers: Mapping[Any, Watcher] | None) -> dict[fx.Node, Watcher]:
    return {watched._node: watcher for watched, watcher in (watchers or {}).items()}


def _may_overwrite_input(node: fx.Node) -> bool:
    source = node.all_input_nodes[0] if node.target in _IN_PLACE else None
    return (
        source is not None
        and source.target in _NEVER_ALIAS
        and len(source.users) == 1
        and source.meta["type"] == node.meta["type"]
    )


def _is_faster_as_convolution(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return (
        _PREFERS_CONVOLUTION
        and input.is_cpu
        and input.dtype == torch.float32
        and weight.dim() == 2
        and (bias is None or bias.shape == weight.shape[:1])
        and input.shape[:-1].numel() >= _FEWEST_ROWS
        and weight.numel() >= _FEWEST_WEIGHTS
    )


def _linear_as_convolution(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    image = input.reshape(1, -1, 1, input.shape[-1]).movedim(-1, 1)
    return F.conv2d(image, weight[..., None, None], bias).movedim(1, -1).reshape(*input.shape[:-1], -1).contiguous()


def release_weights(graph: Graph) -> None:
    """Free the quantized weights that running has cached."""
    for module in graph.modules():
        if isinstance(module, WeightQuantizer):
            module.release()
