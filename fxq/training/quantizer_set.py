"""All the trainable quantizers of a model, under the names that checkpoints know them by."""

from collections.abc import Mapping

from torch import Tensor, nn

from fxq.ir import storage
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers, inserted_before
from fxq.ir.views import Operation, Variable
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.planning.masks import only_softmax_reads
from fxq.planning.ownership import input_quantizer_nodes
from fxq.training.checkpoints import PLAN_KEY, StoredPlan
from fxq.training.quantizers import (
    TrainableActivation,
    TrainableBias,
    TrainableConstant,
    TrainableDynamic,
    TrainableQuantizer,
    TrainableWeight,
)

# The buffers of an activation's quantizer that smooth its input, in order, by the operator that applies each.
VECTOR_NAMES = {"sub": "centre", "mul": "smoothing"}


def quantizer_name(owner: str, role: str) -> str:
    """Before it is numbered."""
    return storage.free_path(nn.Module(), f"{owner}_{role}".replace(".", "_").lstrip("_"))


class QuantizerSet(nn.Module):
    """They start with the scales and rounding of a graph's quantizers, and take its smoothing out of it.

    Attributes:
        at: by the name of each `quantize` operation.
        owners: for each, the paths of the user's modules that it belongs to.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.owners: dict[TrainableQuantizer, list[str]] = {}
        trainables: dict[object, TrainableQuantizer] = {}

        def add(start: object, trainable: TrainableQuantizer, role: str, owners: list[str]) -> None:
            if trainables.setdefault(start, trainable) is trainable:
                self.add_module(storage.free_path(self, quantizer_name(next(iter(owners), ""), role)), trainable)
            self.owners.setdefault(trainables[start], []).extend(owners)

        layers, nodes = all_layers(graph), [op for op in graph.operations.values() if op.quantizer]
        readers: dict[object, list[str]] = {}
        for layer in layers:
            readers.setdefault(layer.input.quantizer, []).append(layer.op.module)
        for node in input_quantizer_nodes(graph):
            start, writers = node._operator, [op.module for op in node.parents]
            make = TrainableActivation if isinstance(start, ActivationQuantizer) else TrainableDynamic
            add(start, make(start), "activation", readers.get(start, writers))
            for type, step in inserted_before(node.output).items():
                trainables[start].register_buffer(VECTOR_NAMES[type], step["other"].value.clone())
        for layer in layers:
            if weight := layer.weight_quantizer:
                add(weight, TrainableWeight(weight, layer.weight.value), "weight", [layer.op.module])
                if bias := layer.bias_quantizer:
                    sources = bias.sources and trainables[bias.sources[0]], trainables[weight]
                    add(bias, TrainableBias(bias, sources), "bias", [layer.op.module])  # type: ignore[arg-type]
        for node in (node for node in nodes if node.quantizer not in trainables):
            constant = TrainableConstant(node._operator.format, is_mask=only_softmax_reads(node.inputs[0]))
            add(node.quantizer, constant, "constant", [op.module for op in node.children])
        self.at = {node.name: trainables[node.quantizer] for node in nodes}
        for step in [op for op in graph.operations.values() if op._inserted]:
            graph.remove(step)
        graph._transforms = {}
        paired = [name for name, child in self.named_children() if isinstance(child, TrainableWeight) and child.paired]
        self._plan = StoredPlan.of(graph, paired).encode()

    def of(self, quantized: Variable | None) -> TrainableQuantizer | None:
        """The one that gives this variable, if one does."""
        return self.at.get(quantized.producer.name) if quantized and quantized.producer else None

    def vectors_at(self, node: Operation | None) -> dict[str, Tensor]:
        """Those of smoothing, by their operators."""
        buffers = dict(self.at[node.name].named_buffers()) if node and node.quantizer else {}
        return {type: buffers[name] for type, name in VECTOR_NAMES.items() if name in buffers}

    def add_vectors(self, state: Mapping[str, Tensor]) -> None:
        """Smooth the activations that are smoothed in a `state_dict`."""
        for name, quantizer in self.named_children():
            for vector in VECTOR_NAMES.values():
                if (saved := state.get(f"{name}.{vector}")) is not None and isinstance(quantizer, TrainableActivation):
                    quantizer.register_buffer(vector, saved.to(quantizer.base, copy=True))

    def fits(self, state: Mapping[str, Tensor]) -> bool:
        """Whether a `state_dict` holds the tensors of just these quantizers."""

        def sizes(tensors: Mapping[str, Tensor]) -> dict[str, int]:
            return {key: tensor.numel() for key, tensor in tensors.items() if key != PLAN_KEY}

        return sizes(state) == sizes(self.state_dict())

    def get_extra_state(self) -> Tensor:
        return self._plan.clone()

    def set_extra_state(self, state: Tensor) -> None:
        stored = StoredPlan.decode(state)
        self._plan = stored.encode()
        for name, quantizer in self.named_children():
            if isinstance(quantizer, TrainableWeight):
                quantizer.paired = name in stored.paired
