"""Copies of the user's model in which some modules are replaced."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn

from fxq._support.deferred import loaded
from fxq.capture.copying import copy_of
from fxq.capture.skeleton import Skeleton, is_plain_layer, is_transposed, weight_of
from fxq.errors import FxqError
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers, inserted_after, inserted_before
from fxq.modules.fixed_types import FixedTypes
from fxq.modules.tying import first_paths, named_tensors
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer

_STEP_NAMES = {"matmul": "turn", "sub": "centre", "mul": "factors"}


class MisfitError(Exception):
    """The graph's layers do not stand for the model's modules."""


class LayerFactory(Protocol):
    """Makes the modules that stand for quantized layers."""

    def layer(self, layer: Layer) -> nn.Module | None:
        """From a convolution's or linear layer's input, not yet rounded, to its output."""

    def weight(self, layer: Layer) -> nn.Module:
        """Gives the weight or, called with indices, those rows of it."""


def with_replaced(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> Any:
    """A copy in eval mode. Whatever referred to a replaced module, such as a list or a second name, has the new one."""
    return copy_of(model, {id(old): new for old, new in replacements.items()}).eval()


def refuse_save_pretrained(model: nn.Module, way_out: str) -> None:
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = functools.partial(_refuse, way_out)


def _refuse(way_out: str, *_: object, **__: object) -> NoReturn:
    raise FxqError(
        f"from_pretrained could not read this model's quantized layers, and would give them random weights. {way_out}."
    )


def input_quantizer(layer: Layer) -> ActivationQuantizer | DynamicQuantizer | None:
    """Not one with blocks of integers, which only simulates what some kernels do by themselves."""
    source = layer.input.quantizer
    is_applied = isinstance(source, ActivationQuantizer | DynamicQuantizer) and not source.format.has_integer_blocks
    return source if is_applied else None  # type: ignore[return-value]


def with_quantized_layers(skeleton: Skeleton, graph: Graph, make: LayerFactory, **settings: Any) -> Any:
    """The model in float32. All of its own code runs, so that it takes a cache and any other argument."""
    model, by_module = skeleton.hollow_model(**settings), defaultdict[nn.Module, list[Layer]](list)
    modules = dict(model.named_modules(remove_duplicate=False))
    for layer in (layer for layer in all_layers(graph) if layer.weight_quantizer):
        if layer.is_helper or not layer.op.module:
            raise MisfitError(f"{layer.op.module or 'the model'} has layers of its own")
        by_module[_holder(modules, layer)].append(layer)
    tables = {module.weight: layers for module, layers in by_module.items() if isinstance(module, nn.Embedding)}
    for module in model.modules():  # T5 keeps its table once more, in a module that never runs
        if isinstance(module, nn.Embedding) and module.weight in tables:
            by_module.setdefault(module, tables[module.weight])
    firsts, filled = first_paths(named_tensors(model)), dict[str, Tensor]()
    for module, layers in by_module.items():
        if is_plain_layer(module) and all(modules[layer.op.module] is module for layer in layers):
            _replace(model, module, _layer_for(layers, skeleton, make))
        else:
            _pack_within(module, layers, make)
    tied = {path for alias, first in firsts.items() if alias != first for path in (alias, first)}
    for layer in (layer for layer in all_layers(graph) if not layer.weight_quantizer):
        module = modules.get(layer.op.module, model)
        if isinstance(module, nn.Embedding) and (scaling := inserted_after(layer)):
            module.weight = _frozen(layer.weight.value * scaling["other"].value)
        elif is_plain_layer(module) and _needs_graph(module, layer, skeleton, f"{layer.op.module}.weight" in tied):
            _replace(model, module, _framed(_in_float(module, layer), layer, skeleton))
    for path, empty in named_tensors(model).items():
        if empty.is_meta:
            first, (owner, _, name) = firsts.get(path, path), path.rpartition(".")
            if first not in filled:
                held = (skeleton.tensor(graph, alias) for alias in firsts if firsts[alias] == first)
                value = next((tensor for tensor in held if tensor is not None), None)
                if value is None or value.shape != empty.shape:
                    raise MisfitError(f"the graph does not hold {path}")
                value = loaded(value).to(empty.dtype, copy=True, memory_format=torch.contiguous_format)
                filled[first] = nn.Parameter(value, requires_grad=False) if isinstance(empty, nn.Parameter) else value
            setattr(model.get_submodule(owner), name, filled[first])
    return model


def _holder(modules: Mapping[str, nn.Module], layer: Layer) -> nn.Module:
    """The module that runs the layer, unless that reads the weight of a child instead of calling it."""
    runner, path = modules[layer.op.module], layer.weight.name.rpartition(".")[0]
    is_childs = path.startswith(f"{layer.op.module}.") and not is_plain_layer(runner)
    return modules.get(path, runner) if is_childs else runner


def _replace(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """In place, since a closure that `__init__` made would not follow the model into a copy."""
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module is old:
            model.set_submodule(path, new)


class Framed(FixedTypes):
    """A layer with a turn, a centre and factors on its input, and gains and shifts on its output, if it needs them."""

    turn: Tensor | None
    centre: Tensor | None
    factors: Tensor | None
    gains: Tensor | None
    shifts: Tensor | None

    def __init__(self, layer: nn.Module, vectors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.layer = layer
        for name in ("turn", "centre", "factors", "gains", "shifts"):
            self.register_buffer(name, vectors[name].clone() if name in vectors else None)

    def forward(self, values: Tensor) -> Tensor:
        result = values if self.turn is None else values.float() @ self.turn
        result = result if self.centre is None else result - self.centre
        result = self.layer(result if self.factors is None else result * self.factors)
        result = result if self.gains is None else result * self.gains
        return (result if self.shifts is None else result + self.shifts).to(values.dtype)

    def __getattr__(self, name: str) -> Any:
        is_the_layers = name in ("weight", "bias", "in_features", "out_features", "stride")
        return getattr(self.layer, name) if is_the_layers else super().__getattr__(name)


def _layer_for(layers: list[Layer], skeleton: Skeleton, make: LayerFactory) -> nn.Module:
    layer = layers[0]
    has_one_scale = len(layers) == 1 or not isinstance(layer.input.quantizer, ActivationQuantizer)
    if not has_one_scale or (module := make.layer(layer)) is None:
        raise MisfitError(f"{layer.name} runs in several ways")
    return _framed(module, layer, skeleton)


def _needs_graph(module: nn.Module, layer: Layer, skeleton: Skeleton, is_tied: bool) -> bool:
    """Whether a float layer takes its tensors from the graph. Passes may have changed them before it was raised."""
    kinds = transform.kinds if (transform := layer.op._choice.transform) else ()
    if "copies" in kinds or inserted_before(layer.input) or inserted_after(layer):
        return True
    is_kept_unfolded = {f"gain/{layer.op.name}", f"own/{layer.op.module}.weight"} <= skeleton.tensors.keys()
    is_alike = layer.takes_bias and weight_of(module).shape == layer.weight.shape
    return is_alike and not is_kept_unfolded and (bool(kinds) or not is_tied)


def _in_float(module: Any, layer: Layer) -> nn.Module:
    weight = loaded(layer.weight.value)
    if layer.kind == "linear" and weight_of(module).shape != weight.shape:
        module = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    module.weight = _frozen(weight.T if is_transposed(module) else weight)
    if layer.bias:
        module.bias = _frozen(layer.bias.value)
    return module


def _frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.detach().clone(memory_format=torch.contiguous_format), requires_grad=False)


def _framed(module: nn.Module, layer: Layer, skeleton: Skeleton) -> nn.Module:
    vectors = {_STEP_NAMES[type]: step["other"].value for type, step in inserted_before(layer.input).items()}
    if shrinking := inserted_after(layer):
        vectors["gains"] = shrinking["other"].value
    if (gain := skeleton.tensors.get(f"gain/{layer.op.name}")) is not None:  # the model's own code applies it again
        if len(gain) != layer.channels:
            raise MisfitError(f"{layer.name} has grown")
        inverse, shift = (
            vector.to(layer.op.graph.device).view(-1, *[1] * (-1 - layer.channel_axis))
            for vector in (gain.where(gain != 0, 1).reciprocal(), skeleton.tensors[f"shift/{layer.op.name}"])
        )
        vectors |= {"gains": vectors.get("gains", 1) * inverse, "shifts": -shift * inverse}
    return Framed(module, vectors) if vectors else module


class Stored(nn.Module):
    """One of a module's tensors, in the shape and the float type that it had. Called with indices, those rows of it."""

    gains: Tensor | None

    def __init__(self, source: nn.Module, original: Tensor, device: torch.device, gains: Tensor | None = None) -> None:
        super().__init__()
        self.source, self.shape = source, original.shape
        self.like = nn.Parameter(original.new_empty(0, device=device), requires_grad=False)
        self.register_buffer("gains", None if gains is None else gains.clone())

    def forward(self, indices: Tensor | None = None) -> Tensor:
        values = self.source().reshape(self.shape) if indices is None else self.source(indices)
        return (values if self.gains is None else values * self.gains).to(self.like.dtype)


class _Lookup(nn.Embedding):
    """Stands between a table's class and `nn.Embedding`, so that a subclass keeps its own `forward`."""

    def forward(self, input: Tensor) -> Tensor:
        return self.get_submodule("packed_weight")(input)


def _pack_within(module: Any, layers: list[Layer], make: LayerFactory) -> None:
    parameters, stored = dict(module.named_parameters(recurse=False)), {}
    for layer in {layer.weight_quantizer: layer for layer in layers}.values():
        name = "weight" if isinstance(module, nn.Embedding) else layer.weight.name.rpartition(".")[2]
        name = name if name in parameters else re.sub(r"(_\d+)+$", "", name)  # folding numbers what it rearranges
        if (weight := parameters.pop(name, None)) is None or weight.numel() != torch.Size(layer.weight.shape).numel():
            raise MisfitError(f"{layer.name} computes its weight")
        gains = shrinking["other"].value if (shrinking := inserted_after(layer)) else None
        stored[name] = Stored(make.weight(layer), weight, layer.op.graph.device, gains)
    replace_tensors(module, stored)


def replace_tensors(module: Any, stored: Mapping[str, Stored]) -> None:
    """The module's code reads these tensors as it did, and gets them unpacked."""
    for name, source in stored.items():
        delattr(module, name)
        module.add_module(f"packed_{name}", source)
    module.__class__ = _unpacking(module.__class__, tuple(stored))


@functools.cache
def _unpacking(cls: type[nn.Module], names: tuple[str, ...]) -> type[nn.Module]:
    bases = (_Lookup,) if cls is nn.Embedding else (cls, _Lookup) if issubclass(cls, nn.Embedding) else (cls,)
    members: dict[str, Any] = {name: _unpacked(name) for name in names}
    # The subclass has no name that pickle could import, so it is made again.
    members["__reduce_ex__"] = lambda self, _: (_blank, (cls, names), self.__getstate__())
    return type(cls.__name__, bases, members | {"__module__": cls.__module__})


def _unpacked(name: str) -> property:
    return property(lambda module: module.get_submodule(f"packed_{name}")())


def _blank(cls: Any, names: tuple[str, ...]) -> nn.Module:
    return object.__new__(_unpacking(cls, names))
