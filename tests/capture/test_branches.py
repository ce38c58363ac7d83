"""A model that branches or loops on a size. Its graph and its file are right at a size, or refuse it."""

import contextlib
import functools
import math

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from torch import nn

import fxq
from fxq.backends.openvino.session import import_openvino
from fxq.ir import conditions
from fxq.ir.signature import Input, Signature
from fxq.onnx.size_check import insert_size_check
from tests.support import Lambda, node_types, noise, run, session, small_bert, sqnr, tiny_decoder, tokens

REFUSALS = (Fail, InvalidArgument, RuntimeException)


def padded_to_four(m, x):
    return m.a(F.pad(x, (0, 0, 0, -x.shape[1] % 4)) if x.shape[1] % 4 else x).mean(1)


def in_chunks(m, x):
    return torch.cat([m.a(x[16 * index : 16 * index + 16]) for index in range(math.ceil(x.shape[0] / 16))])


def windowed_when_long(m, x):
    return m.a(x[:, :30] if x.shape[1] > 40 else x).mean(1)


@pytest.mark.parametrize(
    ("forward", "taken", "refused"),
    [
        (lambda m, x: m.a(x - x.mean(0) if x.shape[0] > 1 else x), [(2, 1)], [(1, 8)]),
        (lambda m, x: m.a(x if x.shape[1] == 1 else x - x.mean(1, True)), [(1, 2)], [(2, 1)]),
        (lambda m, x: torch.cat([m.a(chunk) for chunk in x.split(16)]), [(16, 3)], [(17, 8), (40, 8)]),
        (in_chunks, [(16, 3)], [(17, 8)]),
        (windowed_when_long, [(2, 35), (2, 40)], [(2, 41)]),
        (padded_to_four, [(2, 5), (2, 12), (1, 1)], []),
        (lambda m, x: m.a(x[:, :10] if x.shape[1] > 10 else x).mean(1), [(2, 3), (2, 50)], []),
        (lambda m, x: m.a(x.cumsum(1) if x.shape[1] > 1 else x), [(2, 1)], []),
    ],
    ids=["one sample", "one step", "split", "range", "far limit", "padding", "truncation", "shortcut"],
)
@pytest.mark.sampled(5)
def test_each_size_is_served_or_refused(forward, taken, refused, path):
    model = Lambda(forward, a=nn.Linear(16, 16))
    batches = [x * torch.rand(8, 1, 1) * 2 for x in noise(8, 8, 16)]
    fxq.quantize(model, batches, dynamic_shapes={"x": [0, 1]}, effort="fast").save(path.with_suffix(".fxq"))
    (loaded := fxq.load(path.with_suffix(".fxq"))).export(path)
    for x in (torch.randn(*sizes, 16) for sizes in taken):
        assert sqnr(model(x), loaded(x)) > 20 and sqnr(model(x), run(path, x)) > 20
    for x in (torch.randn(*sizes, 16) for sizes in refused):
        with pytest.raises(fxq.FxqError, match="path that needs"):
            loaded(x)
        with pytest.raises(REFUSALS, match="this model needs"):
            run(path, x)
    assert ("Not" in node_types(path)) == bool(refused)


def test_no_runtime_optimizes_the_check_away(path):
    model = Lambda(lambda m, x: m.a(x.flatten(1)) * (2 if x.shape[0] > 1 else 1), a=nn.Linear(16, 16))
    fxq.quantize(model, batches := noise(8, 4, 4), target="openvino", effort="fast").export(path)
    runtimes = [functools.partial(run, path)]
    compiled = import_openvino().Core().compile_model(path, "CPU")
    if compiled.get_property("INFERENCE_NUM_THREADS") > 1:  # on one thread, it reports no error of any node
        runtimes.append(lambda x: torch.from_numpy(compiled(x.numpy())[0]))
    for runtime in runtimes:
        assert sqnr(model(batches[0]), runtime(batches[0])) > 25
        with pytest.raises(Exception, match="this model needs"):
            runtime(batches[0][:1])


@pytest.mark.exhaustive
def test_a_compiled_graph_refuses_the_other_path_too():
    graph = fxq.trace(Lambda(lambda m, x: x * 2 if x.shape[0] > 4 else x), torch.ones(6, 2))
    compiled = torch.compile(graph, backend="eager", fullgraph=True, dynamic=True)
    graph(torch.ones(6, 2))
    assert compiled(torch.ones(9, 2)).sum() == 36
    with pytest.raises(Exception, match=r"path that needs|exception"):
        compiled(torch.ones(3, 2))


def test_the_summary_names_the_branch():
    model = Lambda(lambda m, x: m.a(x * 2 if x.shape[0] > 4 else x), a=nn.Linear(4, 4))
    summary = fxq.quantize(model, noise(8, 4), effort="fast").summary()
    assert "branches at test_branches.py" in summary and "batch > 4" in summary


def test_a_file_checks_that_two_sizes_are_equal_if_the_model_does(path):
    model = Lambda(lambda m, x: x[0] + x[1] if x[0].shape[0] == x[1].shape[0] else x[0] - x[1])
    fxq.QuantizedModel(fxq.trace(model, {"x": noise(4, 3, count=2)})).export(path)
    assert run(path, torch.ones(2, 3), torch.ones(2, 3))[0].sum() == 12
    with pytest.raises(REFUSALS):
        run(path, torch.ones(2, 3), torch.ones(1, 3))


def test_an_axis_is_fixed_under_a_condition_that_cannot_be_checked():
    graph = fxq.trace(Lambda(lambda m, x: x * 2 if x.shape[0] & 3 else x), torch.ones(4, 2))
    assert graph.dynamic_axes == {"x": {}}


@pytest.mark.exhaustive
@pytest.mark.parametrize("build", [small_bert, lambda: tiny_decoder("gpt2")])
def test_a_transformer_takes_a_single_token(build):
    model, single = build(), {"input_ids": torch.tensor([[5]]), "attention_mask": torch.tensor([[1]])}
    graph = fxq.trace(model, tokens(6))
    assert sqnr(model(**single)[0], graph(**single)[0]) > 80
    assert all(map(conditions.is_assumed, graph._signature.conditions))  # so its file needs no check


@pytest.mark.parametrize(
    "condition",
    [
        "(a - 7) // 3 == -1 or (a - 7) % b != 1",
        "not (min(a, b, 4) < 3 and max(a, 2*b) >= abs(-a + 9))",
        "math.ceil(a / 4) == math.trunc(0.5*torch.sym_float(b))",
        "math.floor(math.sqrt(a))**2 > a - b % 2 - 1",
    ],
)
def test_a_file_computes_conditions_as_python_does(condition, path):
    x = ir.val("x", ir.DataType.FLOAT, ["a", "b"])
    (node := ir.node("Relu", [x])).outputs[0].type = x.type
    graph = ir.Graph([x], node.outputs, nodes=[node], opset_imports={"": 21}, name="check")
    described = Input("x", (1, 1), torch.float32, {0: "a", 1: "b"})
    insert_size_check(graph, Signature(None, None, (described,), (condition,), None, ()))
    ir.save(ir.Model(graph, ir_version=10), path)
    opened = session(path)
    for a, b in (np.array(index) + 1 for index in np.ndindex(10, 5)):
        expected = eval(condition, {"math": math, "torch": torch, "a": int(a), "b": int(b)})
        assert conditions.holds(condition, {"a": int(a), "b": int(b)}) == expected
        with contextlib.nullcontext() if expected else pytest.raises(REFUSALS):
            opened.run(None, {"x": np.ones((a, b), np.float32)})


def test_a_path_that_only_tracing_takes_is_refused():
    model = Lambda(lambda m, x: m.a(x) * (1.5 if torch.compiler.is_exporting() else 1), a=nn.Linear(16, 16))
    with pytest.raises(fxq.FxqError, match=r"something else under torch\.export"):
        fxq.quantize(model, noise(8, 16))
