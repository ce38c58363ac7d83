"""Giving a plan to a training checkpoint that holds none.

Training then ignored some of a runtime's rules, so the model is planned again without those. The checkpoint's
quantizers, which are named after their modules, tell which layers were float, and their scales which had more bits.
"""

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from fxq.api.targets import backend_for
from fxq.capture.ends import BOTH_ENDS
from fxq.errors import FxqError, SpeedWarning, warn
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.plan import Plan
from fxq.ir.views import quantizer_node_of
from fxq.modules.tying import first_paths
from fxq.onnx.backend import OnnxBackend
from fxq.planning.backend import Backend
from fxq.planning.overrides import Overrides, resolve_overrides
from fxq.planning.planner import Planner
from fxq.planning.schemes import Scheme
from fxq.planning.selection import select_schemes
from fxq.training.checkpoints import StoredPlan
from fxq.training.quantizer_set import QuantizerSet, quantizer_name
from fxq.training.quantizers import TrainableActivation

State = Mapping[str, Tensor]  # of the quantizers

_FEWEST_INPUTS_PAIRED = 64  # GPTQ limited the pairs of a filter on pixels from this size on


@dataclass(frozen=True)
class Migration:
    """Holds the options of `prepare_qat`, which are those that such a checkpoint was made with."""

    scheme: Scheme
    overrides: Overrides | None
    has_budget: bool

    def plan(self, teacher: Graph, calibrated: Graph, fresh: QuantizerSet, saved: State) -> StoredPlan | None:
        """`fresh` are the quantizers that the model has now, from `calibrated`. None if `saved` is no such state."""
        backend = calibrated.plan and calibrated.plan.backend
        if not (isinstance(backend, OnnxBackend) and any(key.endswith(".offsets") for key in saved)):
            return None
        graph, backend = teacher._fork(), _earlier(backend)
        overridden = resolve_overrides(graph, self.overrides, backend)
        planned, _ = select_schemes(graph, backend, self.scheme, overridden, BOTH_ENDS)
        names = _weight_quantizers(graph, planned, saved)
        if not names:
            return None
        input_bits = _input_bits(calibrated, fresh, saved) if self.has_budget else {}
        for layer in all_layers(graph):
            if layer in names:
                asked = overridden.get(layer.op) or self.scheme
                bits = 1 - float(saved[f"{names[layer]}.base"].median().log2())  # `base` is a share of the peak
                raised = _raised(backend, asked, planned.get(layer, asked), bits, input_bits.get(layer.op.name, 0))
                if raised or layer not in planned:
                    overridden[layer.op] = raised or asked
            elif layer in planned:
                overridden[layer.op] = None
        plan: Plan[Any] = Planner(backend, self.scheme).plan(graph, overridden)
        paired = [name for layer, name in names.items() if _was_paired(layer, plan, saved[f"{name}.offsets"])]
        return replace(StoredPlan.of(calibrated, paired), plan=replace(plan, backend=None))


def accepting_backend(graph: Graph, planner: Planner, overrides: Overrides | None) -> Backend:
    """The planner's or, if only the runtime's rules leave nothing to quantize, the one without them.

    Such a model could train, and its checkpoint needs one to load into.
    """

    def refuses(backend: Backend) -> bool:
        try:
            select_schemes(graph, backend, planner.scheme, resolve_overrides(graph, overrides, backend), planner.ends)
        except FxqError:
            return True
        return False

    backend = planner.backend
    if not (isinstance(backend, OnnxBackend) and refuses(backend)) or refuses(earlier := _earlier(backend)):
        return backend
    warn(
        f"The target {backend.name!r} has an integer kernel for no layer of {graph.name}. It trains with quantizers, "
        "but will not run on integers there. Choose another target, unless you are loading a checkpoint.",
        SpeedWarning,
    )
    return earlier


def _earlier(backend: OnnxBackend) -> OnnxBackend:
    target: Any = backend.target
    if target.runtime == "qnn":
        target = replace(target, per_tensor_layers=(*target.per_tensor_layers, "linear", "matmul", "embedding"))
    if target.runtime in ("ncnn", "qnn", "tensorrt"):
        return backend_for(replace(target, runtime="other"))  # type: ignore[return-value]
    without_patches = copy.copy(backend)
    without_patches.kernels = [kernel for kernel in backend.kernels if not getattr(kernel, "unfolds", False)]
    return without_patches


def _weight_quantizers(graph: Graph, planned: Mapping[Layer, Scheme], saved: State) -> dict[Layer, str]:
    """The name of each layer's. Where a module has too few, those of cells, bags and the like are the missing ones."""
    sharing, by_name = defaultdict[object, list[Layer]](list), defaultdict[str, list[list[Layer]]](list)
    for layer in all_layers(graph):
        sharing[layer.weight, layer.kind == "embedding", layer in planned and planned[layer].weights].append(layer)
    for layers in sharing.values():
        by_name[quantizer_name(layers[0].op.module, "weight")].append(layers)
    found = dict[Layer, str]()
    for stem, groups in by_name.items():
        numbered = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(1)))
        names = list(itertools.takewhile(lambda name: {f"{name}.base", f"{name}.offsets"} <= saved.keys(), numbered))
        likeliest = sorted(groups, key=lambda layers: (layers[0] not in planned, layers[0].is_decomposed))[: len(names)]
        for layers, name in zip((layers for layers in groups if layers in likeliest), names, strict=False):
            found |= dict.fromkeys(layers, name)
    return found


def _input_bits(calibrated: Graph, fresh: QuantizerSet, saved: State) -> dict[str, float]:
    """By the layer's operation: how many it takes to cover the input's range with the saved scale."""
    by_quantizer: dict[object, float] = {
        quantizer: quantizer.format.bits + math.log2(float(quantizer.base) / float(saved[f"{name}.base"]))
        for name, quantizer in fresh.named_children()
        if isinstance(quantizer, TrainableActivation) and f"{name}.base" in saved
    }
    nodes = {layer.op.name: quantizer_node_of(layer.input) for layer in all_layers(calibrated)}
    return {name: by_quantizer.get(fresh.at[node.name], 0) for name, node in nodes.items() if node}


def _raised(backend: OnnxBackend, asked: Scheme, planned: Scheme, weights: float, inputs: float) -> Scheme | None:
    """The wider scheme whose bits are nearest to these estimates, if that is not the `planned` one."""

    def nearest(estimate: float, least: int) -> int:
        return min((least, max(least, 8), 16), key=lambda bits: abs(bits - estimate))

    least = planned.weights.bits, planned.activations.bits if planned.activations else 16
    if (bits := tuple(map(nearest, (weights, inputs), least))) == least:
        return None
    wide = backend._widened(asked, max(bits[0], 8))
    return replace(wide, activations=wide.activations and replace(wide.activations, bits=max(bits[1], 8)))


def _was_paired(layer: Layer, plan: Plan[Any], offsets: Tensor) -> bool:
    choice = plan[layer.op]
    if layer.reads_pixels and choice.saturates:
        return offsets[0].numel() >= _FEWEST_INPUTS_PAIRED and bool(offsets.any())
    return layer.kind != "embedding" and choice.inputs[layer.weight_port].paired  # type: ignore[union-attr]


def complete_model(
    deployed: Collection[str], model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """One that held the captured tensors had those that are not saved by their modules, and none that nothing read."""
    marker = state.get(f"{prefix}_extra_state")
    if marker is None or marker.dim():
        return
    inner, prefix = model.get_submodule("model"), f"{prefix}model."
    current = inner.state_dict(keep_vars=True)
    for path, buffer in inner.named_buffers():
        if path not in current and prefix + path in state:
            buffer.copy_(state.pop(prefix + path))
    for path in first_paths(current).values():
        if path not in deployed:
            state.setdefault(prefix + path, current[path])
