"""Stands in for a toolchain that takes a float graph and a side file, and quantizes the graph by it."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper


def apply_encodings(path):
    """Returns the path of a graph that computes with the side file's grids."""
    model, document = onnx.load(path), json.loads(path.with_suffix(".encodings").read_text())
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for entry in document["param_encodings"]:
        weight, scales = stored[entry["name"]], np.array(entry["scale"])
        assert any(
            _is_on_grid(weight.swapaxes(0, axis).reshape(len(scales), -1) / scales[:, None])
            for axis in range(weight.ndim)
            if weight.shape[axis] == len(scales) or len(scales) == 1
        )
    for entry in document["activation_encodings"]:
        [scale], [lowest] = entry["scale"], entry["offset"]
        grid = scale, lowest, lowest + 2 ** entry["bw"] - 1, entry.get("rounding", "half_even")
        readers = [node for node in model.graph.node if entry["name"] in node.input]
        _insert(model.graph, entry["name"], readers, *grid)
    return _saved(model, path)


def _is_on_grid(codes):
    return np.allclose(codes, codes.round(), atol=1e-2, rtol=1e-6)


def _insert(graph, tensor, readers, scale, lowest, highest, rounding):
    added, prefix = [], f"grid{len(graph.node)}_"

    def call(type, *inputs):
        names = [name if isinstance(name, str) else constant(name) for name in inputs]
        added.append(helper.make_node(type, names, [f"{prefix}{len(added)}"]))
        return added[-1].output[0]

    def constant(value):
        graph.initializer.append(numpy_helper.from_array(np.float32(value), f"constant{len(graph.initializer)}"))
        return graph.initializer[-1].name

    steps = call("Div", tensor, scale)
    codes = {
        "half_even": lambda: call("Round", steps),
        "half_up": lambda: call("Floor", call("Add", steps, 0.5)),
        "half_away_from_zero": lambda: call(
            "Mul", call("Sign", steps), call("Floor", call("Add", call("Abs", steps), 0.5))
        ),
        "toward_zero": lambda: call("Mul", call("Sign", steps), call("Floor", call("Abs", steps))),
    }[rounding]()
    result = call("Mul", call("Clip", codes, lowest, highest), scale)
    for reader in readers:
        reader.input[:] = [result if name == tensor else name for name in reader.input]
    for output in graph.output if not readers else ():
        output.name = result if output.name == tensor else output.name
    start = next((index + 1 for index, node in enumerate(graph.node) if tensor in node.output), 0)
    for index, node in enumerate(added, start):
        graph.node.insert(index, node)


def _saved(model, path):
    onnx.save(model, applied := path.with_name("applied.onnx"))
    return applied
