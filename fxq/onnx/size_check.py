"""Making a file fail on sizes at which its model would take another path.

ONNX has no assertion. So an input is reshaped to its own shape, which is off by one where a condition fails. The model
reads a whole slice of the input, whose end comes from that result. It cannot read the result itself: optimizers would
merge the Reshape away, or lose track of the fixed sizes.
"""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from fxq.ir import conditions
from fxq.ir.signature import Signature

_BOOL, _INT, _FLOAT = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.DOUBLE
_COMPARISONS = {"Eq": "Equal", "Lt": "Less", "LtE": "LessOrEqual", "Gt": "Greater", "GtE": "GreaterOrEqual"}
_DIRECT = {
    "Add": "Add", "Sub": "Sub", "Mult": "Mul", "USub": "Neg", "Not": "Not", "And": "And", "Or": "Or",
    "min": "Min", "max": "Max", "abs": "Abs",
}  # fmt: skip
_ON_FLOATS = {"Div": "Div", "Pow": "Pow", "sqrt": "Sqrt", "floor": "Floor", "ceil": "Ceil", "round": "Round"}
_LONGEST_NAME = 200


def insert_size_check(graph: ir.Graph, signature: Signature) -> None:
    open_conditions = [
        text for text in signature.conditions if conditions.axes_in(text) and not conditions.is_assumed(text)
    ]
    pairs = list(zip(graph.inputs, signature.inputs, strict=True))
    candidates = [(value, described) for value, described in pairs if value.uses() and described.shape]
    if not open_conditions or not candidates:
        return
    checked, sliced_axis = next(((v, min(d.axes)) for v, d in candidates if d.axes), (candidates[0][0], 0))
    readers, arithmetic = list(checked.uses()), _Arithmetic(graph)
    named = {name for condition in open_conditions for name in conditions.axes_in(condition)}
    sizes, tests = dict[str, ir.Value](), []
    for value, described in pairs:
        for axis, name in (pair for pair in described.axes.items() if pair[1] in named):
            if name in sizes:  # runtimes do not check that axes of one name agree
                tests.append(arithmetic.apply("Eq", sizes[name], arithmetic.size(value, axis)))
            else:
                sizes[name] = arithmetic.size(value, axis)
    tests += [conditions.interpret(condition, sizes, arithmetic.apply) for condition in open_conditions]
    fails = arithmetic.apply("Not", functools.reduce(functools.partial(arithmetic.apply, "And"), tests))
    shape = arithmetic.apply("Add", arithmetic.node("Shape", [checked], _INT), arithmetic.cast(fails, _INT))
    reshaped = arithmetic.node("Reshape", [checked, shape])
    arithmetic.nodes[-1].name = f"this model needs {' and '.join(open_conditions)}"[:_LONGEST_NAME]  # errors show it
    whole = arithmetic.node("Slice", [checked, 0, arithmetic.size(reshaped, sliced_axis), sliced_axis])
    whole.shape = checked.shape
    graph.insert_before(graph[0], arithmetic.nodes)
    for reader, port in readers:
        reader.replace_input_with(port, whole)


class _Arithmetic:
    """Python's arithmetic on sizes, as nodes whose values have one element."""

    def __init__(self, graph: ir.Graph) -> None:
        self.nodes: list[ir.Node] = []
        self._graph = graph

    def size(self, tensor: ir.Value, axis: int) -> ir.Value:
        return self.node("Gather", [self.node("Shape", [tensor], _INT), axis])

    def apply(self, name: str, *operands: Any) -> Any:
        if name == "USub" and not isinstance(operands[0], ir.Value):
            return -operands[0]
        if name in _ON_FLOATS or name == "sym_float" or _FLOAT in map(_type_of, operands):
            operands = tuple(self.cast(operand, _FLOAT) for operand in operands)
        if name in _COMPARISONS:
            return self.node(_COMPARISONS[name], operands, _BOOL)
        if name in _DIRECT or name in _ON_FLOATS:
            return self.node((_DIRECT | _ON_FLOATS)[name], operands)
        if name == "NotEq":
            return self.apply("Not", self.apply("Eq", *operands))
        if name in ("sym_float", "trunc"):
            return operands[0] if name == "sym_float" else self.cast(operands[0], _INT)
        return self._divided(*operands, wants_remainder=name == "Mod")

    def _divided(self, dividend: Any, divisor: Any, *, wants_remainder: bool) -> ir.Value:
        """Rounding down, where Div rounds integers toward zero."""
        if _type_of(divisor) == _FLOAT:
            quotient = self.apply("floor", self.apply("Div", dividend, divisor))
            return self.apply("Sub", dividend, self.apply("Mult", quotient, divisor)) if wants_remainder else quotient
        if isinstance(divisor, ir.Value):  # dividing an integer by zero may end the process
            divisor = self.apply("Add", divisor, self.cast(self.apply("Eq", divisor, 0), _INT))
        remainder = self.node("Mod", [dividend, divisor])
        return remainder if wants_remainder else self.node("Div", [self.apply("Sub", dividend, remainder), divisor])

    def cast(self, operand: Any, dtype: ir.DataType) -> Any:
        if not isinstance(operand, ir.Value):
            return dtype.numpy().type(operand).item()
        return operand if operand.dtype == dtype else self.node("Cast", [operand], dtype, to=dtype)

    def node(self, op_type: str, operands: Any, dtype: ir.DataType | None = None, **attributes: Any) -> ir.Value:
        inputs = [operand if isinstance(operand, ir.Value) else self._constant(operand) for operand in operands]
        self.nodes.append(node := ir.node(op_type, inputs, attributes))
        node.outputs[0].dtype = dtype or _type_of(inputs[0])
        return node.outputs[0]

    def _constant(self, number: float) -> ir.Value:
        name = f"size_check_{len(self._graph.initializers)}"
        tensor = ir.tensor(np.array([number], _type_of(number).numpy()), name=name)
        self._graph.register_initializer(value := ir.val(name, tensor.dtype, [1], const_value=tensor))
        return value


def _type_of(operand: Any) -> ir.DataType:
    if isinstance(operand, ir.Value):
        return operand.dtype or _INT
    return _FLOAT if isinstance(operand, float) else _INT
