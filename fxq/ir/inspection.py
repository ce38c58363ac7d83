"""Printing and checking a whole graph."""

from torch import fx

from fxq.errors import FxqError, first_line
from fxq.ir import schema, storage
from fxq.ir.types import infer, type_of
from fxq.ir.views import Operation, Owner, Variable


def render(graph: Owner) -> str:
    lines = [f"graph {graph.name}({', '.join(map(str, graph._signature.inputs))}):"]
    for op in graph.operations.values():
        results = ", ".join(f"{variable.name}: {variable._node.meta['type']}" for variable in op.outputs)
        lines.append(f"  {results} = {op.type}({', '.join(_arguments(op))}){f'  # {op.module}' if op.module else ''}")
    lines.append(f"  return {', '.join(f'{name}={variable.name}' for name, variable in graph.outputs.items())}")
    return "\n".join(lines)


def validate(graph: Owner) -> None:
    try:
        graph.module.graph.lint()
        for node in graph.module.graph.nodes:
            if node.op == "get_attr":
                actual = type_of(storage.get(graph.module, node.target))
            elif callable(node.target):
                actual = infer(node.target, (node.args, node.kwargs), {})
            else:
                continue
            if actual != node.meta["type"]:
                raise FxqError(f"{node.name!r} is recorded as {node.meta['type']}, but is {actual}.")
        if len(graph.outputs) != len(graph._signature.result.leaf_paths()):
            raise FxqError("The graph's outputs do not match the structure of its result.")
    except FxqError:
        raise
    except Exception as error:
        raise FxqError(f"The graph is broken: {first_line(error)}. Edit it only through fxq.Graph.") from error


def _arguments(op: Operation) -> list[str]:
    def text(value: object) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        return Variable(op.graph, value).name if isinstance(value, fx.Node) else repr(value)

    if not (parameters := schema.parameters(op._node.target)):
        return [*map(text, op._node.args), *([op.quantizer.extra_repr()] if op.quantizer else [])]
    named = op._arguments()
    given = [p for p in parameters if not p.has_default_value() or named[p.name] != p.default_value]
    return [("" if schema.element_type(p) == "Tensor" else f"{p.name}=") + text(named[p.name]) for p in given]
