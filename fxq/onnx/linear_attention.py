"""The translation of `fxq.linear_attention`: a Scan over the steps."""

from typing import Any

import onnx_ir as ir
from onnxscript import opset18

op: Any = opset18  # its annotations are for scripts, not for the values of a trace


def linear_attention_scan(state: Any, query: Any, key: Any, value: Any, decay: Any, beta: Any = None) -> Any:
    row, column = op.Constant(value_ints=[-2]), op.Constant(value_ints=[-1])
    sequences = {"query": op.Unsqueeze(query, row), "key": op.Unsqueeze(key, column), "decay": decay}
    sequences["value"] = op.Unsqueeze(value, row)
    if beta is not None:
        sequences |= {"key_row": op.Unsqueeze(key, row), "beta": op.Unsqueeze(op.Unsqueeze(beta, column), column)}
    body = _step({name: ir.val(f"step_{name}", state.dtype) for name in ("state", *sequences)})
    axes = {"scan_input_axes": [1] * len(sequences), "scan_output_axes": [1]}
    scan = op.Scan(state, *sequences.values(), body=body, num_scan_inputs=len(sequences), **axes).producer()
    scan.resize_outputs(2)  # the exporter cannot tell how many a Scan has
    last, answers = scan.outputs
    return op.Squeeze(answers, row), last


def _step(inputs: dict[str, ir.Value]) -> ir.Graph:
    tape = ir.tape.Tape()
    decayed, written = tape.op("Mul", [inputs["state"], inputs["decay"]]), inputs["value"]
    if "beta" in inputs:
        held = tape.op("MatMul", [inputs["key_row"], decayed])
        written = tape.op("Mul", [tape.op("Sub", [written, held]), inputs["beta"]])
    state = tape.op("Add", [decayed, tape.op("Mul", [inputs["key"], written])])
    answer = tape.op("MatMul", [inputs["query"], state])
    state.type = answer.type = inputs["state"].type
    return ir.Graph(list(inputs.values()), [state, answer], nodes=tape.nodes, name="step")
