"""A transformers model of its own class, with integer layers in place of its float ones."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from fxq.capture.calls import with_forward
from fxq.capture.skeleton import Skeleton, is_plain_layer
from fxq.integer.graphs import IntegerModel
from fxq.integer.layers import UNPACKED, Holder, IntegerLayer, Packer, integer_layer
from fxq.integer.packing import Exact
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.passes.smoothquant import smoothing_steps


class MisfitError(Exception):
    """The graph's layers do not stand for the model's modules."""


def with_integer_layers(skeleton: Skeleton, graph: Graph, pack: Packer, **settings: Any) -> Any:
    """In float32. All of the model's own code runs, so that it takes a cache and any other argument."""
    model, by_module = skeleton.hollow_model(**settings), defaultdict[str, list[Layer]](list)
    for layer in all_layers(graph):
        if layer.weight_quantizer:
            by_module[layer.op.module].append(layer)
    first_paths = _first_paths(model)
    for path, layers in by_module.items():
        module = model.get_submodule(path)
        if any(layer.is_helper for layer in layers) or not path:
            raise MisfitError(f"{path or 'the model'} has layers of its own")
        if is_plain_layer(module):
            _replace(model, module, _layer_for(layers, skeleton, pack))
        else:
            _pack_within(module, layers, pack)
    filled: dict[str, Tensor] = {}
    for path, hollow in _tensors(model):
        if hollow.is_meta:
            first, (owner, _, name) = first_paths.get(path, path), path.rpartition(".")
            if first not in filled:
                if (value := skeleton.tensor(graph, first)) is None or value.shape != hollow.shape:
                    raise MisfitError(f"the graph does not hold {path}")
                value = value.to(hollow.dtype, copy=True, memory_format=torch.contiguous_format)
                filled[first] = nn.Parameter(value, requires_grad=False) if isinstance(hollow, nn.Parameter) else value
            setattr(model.get_submodule(owner), name, filled[first])
    return model


def around_graph(skeleton: Skeleton, graph: Graph, pack: Packer) -> Any:
    """It has the model's class and configuration, and takes the arguments that were captured."""
    model = skeleton.hollow_model()
    for name in [
        name
        for own in (model.named_children(), model.named_parameters(recurse=False), model.named_buffers(recurse=False))
        for name, _ in own
    ]:
        delattr(model, name)
    model.integer_graph = IntegerModel(graph, pack)
    model.placeholder = nn.Parameter(
        torch.empty(0, device=graph.device), requires_grad=False
    )  # tells `dtype` and `device`
    model.forward = with_forward(model, _run_graph)
    return model


def _run_graph(model: Any, /, *args: Any, return_dict: bool | None = None, **kwargs: Any) -> Any:
    result = model.integer_graph(*args, **kwargs)
    return result.to_tuple() if return_dict is False else result


def _tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]


def _first_paths(model: nn.Module) -> dict[str, str]:
    first: dict[int, str] = {}
    return {path: first.setdefault(id(tensor), path) for path, tensor in _tensors(model)}


def _replace(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module is old:
            model.set_submodule(path, new)


class Smoothed(Exact):
    """A layer whose input is centred and scaled first."""

    centre: Tensor | None
    factors: Tensor | None

    def __init__(self, layer: IntegerLayer, vectors: dict[str, Tensor]) -> None:
        super().__init__()
        self.layer = layer
        self.register_buffer("centre", vectors.get("sub"))
        self.register_buffer("factors", vectors.get("mul"))

    def forward(self, values: Tensor) -> Tensor:
        centred = values if self.centre is None else values - self.centre
        return self.layer(centred if self.factors is None else centred * self.factors).to(values.dtype)

    def __getattr__(self, name: str) -> Any:
        return (
            getattr(self.layer, name)
            if name in ("weight", "bias", "in_features", "out_features")
            else super().__getattr__(name)
        )


def _layer_for(layers: list[Layer], skeleton: Skeleton, pack: Packer) -> nn.Module:
    layer = layers[0]
    has_one_grid = len(layers) == 1 or not isinstance(layer.input.quantizer, ActivationQuantizer)
    if not has_one_grid or (module := integer_layer(layer, pack, rounds_input=True)) is None:
        raise MisfitError(f"{layer.name} runs in several ways")
    if (gain := skeleton.tensors.get(f"gain/{layer.op.name}")) is not None:  # the model's own code applies it again
        device, shift = layer.op.graph.device, skeleton.tensors[f"shift/{layer.op.name}"]
        if len(gain) != layer.channels:
            raise MisfitError(f"{layer.name} has grown")
        module.gains = gain.where(gain != 0, 1).reciprocal().to(device)
        module.bias = ((0 if module.bias is None else module.bias) - shift.to(device)) * module.gains
    vectors = {type: step["other"].value.clone() for type, step in smoothing_steps(layer.input.producer).items()}
    return Smoothed(module, vectors) if vectors else module


class _Stored(Holder):
    """One of a module's tensors, in that tensor's own shape and the model's float type."""

    kernel = UNPACKED

    def __init__(self, layer: Layer, shape: torch.Size, pack: Packer) -> None:
        super().__init__()
        weight, shares = pack(layer)
        self.hold(weight, shares=shares)
        self.shape = shape
        self.like = nn.Parameter(weight.scale.new_empty(0), requires_grad=False)
        if layer.kind == "embedding":
            self.kernel = "lookup"

    def forward(self, indices: Tensor | None = None) -> Tensor:
        return (self.packed().reshape(self.shape) if indices is None else self.packed.rows(indices)).to(self.like.dtype)


class _Lookup(nn.Embedding):
    """Stands between a table's class and `nn.Embedding`, so that a subclass keeps its own `forward`."""

    def forward(self, input: Tensor) -> Tensor:
        return self.get_submodule("packed_weight")(input)


def _pack_within(module: Any, layers: list[Layer], pack: Packer) -> None:
    """The module's code reads the weight as it did, and gets it unpacked."""
    own = dict(module.named_parameters(recurse=False))
    names = []
    for layer in {layer.weight_quantizer: layer for layer in layers}.values():
        name = "weight" if isinstance(module, nn.Embedding) else layer.weight.name.rpartition(".")[2]
        name = name if name in own else name.rpartition("_")[0]  # folding numbers what it rearranges
        if name in names or name not in own or own[name].numel() != torch.Size(layer.weight.shape).numel():
            raise MisfitError(f"{layer.name} computes its weight")
        delattr(module, name)
        module.add_module(f"packed_{name}", _Stored(layer, own[name].shape, pack))
        names.append(name)
    module.__class__ = _unpacking(module.__class__, tuple(names))


@functools.cache
def _unpacking(cls: type[nn.Module], names: tuple[str, ...]) -> type[nn.Module]:
    bases = (_Lookup,) if cls is nn.Embedding else (cls, _Lookup) if issubclass(cls, nn.Embedding) else (cls,)
    members = {name: property(lambda self, name=name: self.get_submodule(f"packed_{name}")()) for name in names}  # type: ignore[misc]
    return type(cls.__name__, bases, members)
