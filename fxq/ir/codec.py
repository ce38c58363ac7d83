"""A graph as JSON data and named tensors.

fx turns a graph into Python source, so decoding lets no text from the data through unchecked: operators resolve only to
pure ones, paths must be plain, node names are cleaned by fx, and argument names come from the operator's schema.
"""

import dataclasses
import math
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxq._support import internals
from fxq._support.internals import OpOverload
from fxq.errors import FxqError
from fxq.ir import operators, schema, storage, wiring
from fxq.ir.plan import Plan
from fxq.ir.signature import Input, Parameters, Signature
from fxq.ir.trees import Tree
from fxq.ir.types import ScalarType, TensorType, type_of
from fxq.ir.views import Owner
from fxq.numerics.formats import Format
from fxq.numerics.quantizers import (
    EARLIER_OFFSETS,
    ActivationQuantizer,
    BiasQuantizer,
    DynamicQuantizer,
    Quantizer,
    WeightQuantizer,
)

# Their names and fields are part of the file format.
_RECORDS = {cls.__name__: cls for cls in (Signature, Parameters, Input, Tree, TensorType, ScalarType, Format)}
_SYMBOLS = {str(v): v for v in vars(torch).values() if type(v) in (torch.dtype, torch.layout, torch.memory_format)}
_META_KEYS = ("type", "module", "source", "fused", "is_helper")


def encode(graph: Owner) -> tuple[dict[str, Any], dict[str, Tensor]]:
    description = {
        "name": graph.name,
        "origin": graph.origin,
        "extensions": graph.extensions,
        "signature": _encode_value(graph._signature),
        "module_types": graph._module_types,
        "notes": graph._notes,
        "counted_outputs": graph._counted_outputs,
        "has_integer_outputs": graph._has_integer_outputs,
        "nodes": _encode_nodes(graph.module),
    }
    if (plan := graph.plan) is not None:
        description["plan"] = {"target": plan.backend._as_data(), **plan.as_data()}
    return description, dict(graph.module.state_dict())


def decode(
    description: Mapping[str, Any], tensors: Mapping[str, Tensor], cls: Callable[..., Any], backend: Any = None
) -> Any:
    """`backend` is the one that the description's plan is for. Pickles name this function."""
    module, signature = _decode_nodes(description["nodes"], tensors, ""), _decode_value(description["signature"], [])
    graph = cls(module, signature, str(description["name"]), str(description["origin"]))
    graph.extensions = dict(description["extensions"])
    graph._module_types = dict(description["module_types"])
    graph._notes = list(description["notes"])
    graph._counted_outputs = tuple(description.get("counted_outputs", ()))
    graph._has_integer_outputs = bool(description.get("has_integer_outputs"))
    if len(graph.outputs) != len(signature.result.leaf_paths()) or len(graph.inputs) != len(signature.inputs):
        raise FxqError("its inputs and outputs do not match its signature")
    if "plan" in description:
        nodes = zip(description["nodes"], graph.module.graph.nodes, strict=True)
        names = {entry["name"]: node.name for entry, node in nodes}
        plan = Plan.from_data(description["plan"], backend, names.__getitem__)
        graph._transforms = plan.transforms
        graph._adopt(plan)
    graph._compiled()
    return graph


def _encode_nodes(module: fx.GraphModule) -> list[dict[str, Any]]:
    indexes = {node: index for index, node in enumerate(module.graph.nodes)}
    paths = {inner: path for path, inner in module.named_modules()}
    entries = []
    for node in module.graph.nodes:
        entry = {"op": node.op, "name": node.name, "args": _encode_value(node.args, indexes)}
        entry["meta"] = {key: _encode_value(node.meta[key]) for key in _META_KEYS if key in node.meta}
        if node.op == "call_function":
            entry |= {"target": operators.stored_name(node.target), "kwargs": _encode_value(node.kwargs, indexes)}
        elif node.op in ("get_attr", "call_module"):
            entry |= {"target": node.target, **_encode_attribute(storage.get(module, node.target), paths)}
        entries.append(entry)
    return entries


def _encode_attribute(value: Any, paths: Mapping[nn.Module, str]) -> dict[str, Any]:
    match value:
        case Tensor():
            is_channels_last = value.dim() == 4 and value.stride() != torch.empty(value.shape, device="meta").stride()
            trainable = value.requires_grad if isinstance(value, nn.Parameter) else None
            return {"kind": "tensor", "trainable": trainable, "channels_last": is_channels_last}
        case fx.GraphModule():
            return {"kind": "subgraph", "nodes": _encode_nodes(value)}
        case BiasQuantizer():
            sources = value.sources and [paths[source] for source in value.sources]
            return {"kind": "bias", "sources": sources, "bits": value.bits}
        case ActivationQuantizer():
            return {"kind": "activation", "format": _encode_value(value.format), "fixed": _encode_value(value.fixed)}
        case WeightQuantizer():
            return {"kind": "weight", "format": _encode_value(value.format), "axis": value.axis, "paired": value.paired}
    return {"kind": "dynamic", "format": _encode_value(value.format)}


def _decode_nodes(entries: list[dict[str, Any]], tensors: Mapping[str, Tensor], prefix: str) -> fx.GraphModule:
    module = storage.new_module()
    nodes: list[fx.Node] = []
    stored: dict[str, Tensor | nn.Module] = {}
    for entry in entries:
        op, args = entry["op"], _decode_value(entry["args"], nodes)
        meta = {key: _decode_value(entry["meta"][key], []) for key in _META_KEYS if key in entry["meta"]}
        name = storage.free_path(nn.Module(), entry["name"].replace(".", "_"))
        if op == "call_function":
            target = operators.resolve(entry["target"])
            call = _checked_call(target, args, _decode_value(entry["kwargs"], nodes))
            node = module.graph.create_node(op, target, *call, name=name)
            meta["constant"] = wiring.is_constant(target, call)
        elif op in ("get_attr", "call_module"):
            if (path := entry["target"]) not in stored:  # operations that share a scale call one quantizer
                if path != storage.free_path(module, path):
                    raise FxqError(f"{path!r} is not a valid name for a tensor")
                stored[path] = _decode_attribute(entry, tensors, prefix + path)
                storage.put(module, path, stored[path])
            value = stored[path]
            if isinstance(value, Quantizer) != (op == "call_module") or (
                op == "get_attr" and type_of(value) != meta["type"]
            ):
                raise FxqError(f"{path!r} is not what the graph takes it for")
            node = module.graph.create_node(op, path, args, name=name)
            meta["constant"] = op == "get_attr"
        elif op == "placeholder":
            node = module.graph.create_node(op, "", name=name)
            node.target, meta["constant"] = node.name, False
        else:
            node = module.graph.output(*args)
        node.meta.update(meta)
        nodes.append(node)
    for entry in entries:
        if entry.get("sources"):
            storage.get(module, entry["target"]).sources = tuple(
                module.get_submodule(path) for path in entry["sources"]
            )
    module.graph.lint()
    return module


def _checked_call(
    target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(target, OpOverload):
        named = schema.by_name(target, args, kwargs)
        return schema.as_call(target, {name: schema.coerce(target, name, value) for name, value in named.items()})
    leaves: list[Any] = []
    fx.node.map_aggregate(args, leaves.append)
    if not all(isinstance(leaf, fx.Node | int | float) for leaf in leaves) or (
        target is operator.getitem and len(leaves) != 2
    ):
        raise FxqError(f"{operators.type_name(target)} cannot take {args}")
    return args, {}


def _decode_attribute(entry: Mapping[str, Any], tensors: Mapping[str, Tensor], path: str) -> Tensor | nn.Module:
    quantizer: Quantizer
    match entry["kind"]:
        case "tensor":
            # The layout picks the kernel, and so the last bits of the result.
            tensor = tensors[path].clone(memory_format=torch.channels_last) if entry["channels_last"] else tensors[path]
            return tensor if entry["trainable"] is None else nn.Parameter(tensor, requires_grad=entry["trainable"])
        case "subgraph":
            return _decode_nodes(entry["nodes"], tensors, f"{path}.")
        case "bias":
            quantizer = BiasQuantizer(len(tensors[f"{path}.correction"]), None, _bias_bits(entry))
        case "weight":
            if f"{path}.{EARLIER_OFFSETS}" in tensors:
                tensors = {**tensors, f"{path}.code_offsets": tensors[f"{path}.{EARLIER_OFFSETS}"]}
            quantizer = WeightQuantizer(
                _decode_value(entry["format"], []),
                tensors[f"{path}.code_offsets"].shape,
                entry["axis"],
                entry["paired"],
            )
        case "activation":
            quantizer = ActivationQuantizer(_decode_value(entry["format"], []), _decode_value(entry.get("fixed"), []))
        case "dynamic":
            quantizer = DynamicQuantizer(_decode_value(entry["format"], []))
        case kind:
            raise FxqError(f"{kind!r} is not a kind of stored value")
    quantizer.load_state_dict({key: tensors[f"{path}.{key}"] for key in quantizer.state_dict()}, assign=True)
    return quantizer


def _bias_bits(entry: Mapping[str, Any]) -> int:
    if (bits := entry.get("bits", 32)) not in range(8, 33):
        raise FxqError(f"a bias cannot have {bits!r} bits")
    return bits


def _encode_value(value: Any, indexes: Mapping[fx.Node, int] | None = None) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case fx.Node() if indexes is not None:
            return {"node": indexes[value]}
        case list():
            return [_encode_value(item, indexes) for item in value]
        case tuple():
            return {"tuple": _encode_value(list(value), indexes)}
        case Mapping():
            return {"dict": [_encode_value([key, item], indexes) for key, item in value.items()]}
        case torch.device():
            return {"device": None}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": str(value)}
    if _RECORDS.get(type(value).__name__) is not type(value):
        raise FxqError(f"Cannot save the value {value!r}. Use tensors, numbers and strings in the model's calls.")
    fields = [field.name for field in dataclasses.fields(value) if field.compare]
    return {type(value).__name__: {name: _encode_value(getattr(value, name)) for name in fields}}


def _decode_value(data: Any, nodes: list[fx.Node]) -> Any:
    if isinstance(data, list):
        return [_decode_value(item, nodes) for item in data]
    if not isinstance(data, dict):
        return data
    [(tag, content)] = data.items()
    match tag:
        case "float":
            return float(content)
        case "node":
            return nodes[content]
        case "tuple":
            return tuple(_decode_value(content, nodes))
        case "dict":
            return dict(_decode_value(content, nodes))
        case "device":
            return torch.device("cpu")
        case "torch":
            return _SYMBOLS[content]
    fields = {name: _decode_value(item, []) for name, item in content.items()}
    if tag == "Tree":
        fields["cls"] = _result_class(fields["value"], fields["keys"]) if fields["kind"] == "record" else None
    return _RECORDS[tag](**fields)


def _result_class(name: str, keys: tuple[str, ...]) -> type | None:
    """The class of a result, if it is a plain container that the program has already imported. Importing runs code."""
    module, _, attribute = name.partition(":")
    cls = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
    if not isinstance(cls, type):
        return None
    if dataclasses.is_dataclass(cls):
        is_container = internals.is_container(cls) or issubclass(cls, Mapping) or not hasattr(cls, "__post_init__")
        return cls if is_container and set(keys) <= {field.name for field in dataclasses.fields(cls)} else None
    return cls if issubclass(cls, tuple) and getattr(cls, "_fields", None) == keys else None
