"""Making operations from a type name."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, fx

from fxq._support.internals import OpOverload
from fxq.errors import FxqError
from fxq.ir import operators, schema, storage, wiring
from fxq.ir.views import Operation, Owner, Variable


def add_operation(graph: Owner, type: str, inputs: Sequence[Any], attrs: Mapping[str, Any], name: str) -> Operation:
    """Add a call of the first overload of `type` that takes these arguments."""
    if isinstance(inputs, Variable):
        inputs = [inputs]
    constants: list[Variable] = []
    refusals = []
    for target in operators.overloads(type):
        try:
            args, kwargs = _fitted(graph, target, inputs, attrs, name, constants)
            node = wiring.create(graph.module.graph, target, (args, kwargs), name)
        except FxqError as refusal:
            refusals.append(refusal)
            graph._erase_unused(constants)
        else:
            graph._changed()
            return Operation(graph, node)
    # Where the arguments fit an overload and inference failed, that is the refusal that helps.
    raise next((refusal for refusal in refusals if refusal.__cause__), refusals[0])


@contextmanager
def undone_on_error(graph: Owner) -> Iterator[None]:
    """Take back the nodes that were added inside, if it fails."""
    before = set(graph.module.graph.nodes)
    try:
        yield
    except FxqError:
        for node in reversed(graph.module.graph.nodes):
            if node not in before:
                graph.module.graph.erase_node(node)
                if isinstance(node.target, str):
                    storage.drop(graph.module, node.target)
        graph._changed()
        raise


def _fitted(
    graph: Owner, target: OpOverload, inputs: Sequence[Any], attrs: Mapping[str, Any], name: str, added: list[Variable]
) -> wiring.Call:
    parameters = schema.parameters(target)
    if (
        parameters
        and str(parameters[0].type) == "List[Tensor]"
        and not any(isinstance(i, list | tuple) for i in inputs)
    ):
        inputs = [inputs]  # `cat` of [a, b] means the list of both
    if len(inputs) > len(parameters):
        raise FxqError(f"{target} takes at most {len(parameters)} arguments, not {len(inputs)}.")
    given = {parameter.name: value for parameter, value in zip(parameters, inputs, strict=False)} | dict(attrs)
    tensors = {parameter.name for parameter in parameters if schema.element_type(parameter) == "Tensor"}

    def stored(value: Any, key: str) -> Any:
        if key not in tensors or not isinstance(value, Tensor | np.ndarray):
            return value
        added.append(graph.add_constant(f"{name}_{key}", value))
        return added[-1]._node

    named = {}
    for key, value in given.items():
        nodes = fx.node.map_aggregate(graph._unwrap(value), lambda item, key=key: stored(item, key))  # type: ignore[misc]
        named[key] = schema.coerce(target, key, nodes)
    return schema.as_call(target, schema.by_name(target, (), named))
