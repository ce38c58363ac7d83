from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxscript import opset21
from torch import nn

import fxq
from tests.networks import SHAPE, networks
from tests.support import Lambda, SmallResNet, check_export, images, noise, types_of

X = torch.linspace(-2, 2, 384).view(2, 3, 8, 8)


@pytest.fixture
def model():
    return SmallResNet()


@pytest.fixture
def graph(model):
    return fxq.trace(model, X)


def test_operations_and_variables_describe_the_model(graph, model):
    conv, add = graph.operations["block_3_conv2d"], graph.operations["add"]

    assert (graph.name, list(graph.inputs), list(graph.outputs)) == ("SmallResNet", ["image"], ["output"])
    assert (conv.type, conv.module, conv.children, conv.attrs["padding"]) == ("conv2d", "block.3", [add], [1, 1])
    assert conv.source.startswith("support.py:")
    assert (conv.output.shape, conv.output.dtype, conv.output.uses) == ((2, 16, 8, 8), torch.float32, [(add, 1)])
    assert torch.equal(conv["weight"].value, model.block[3].weight)
    assert len(list(graph.parameters())) == len(list(model.parameters()))
    assert "block.3.weight" in repr(graph)


def test_queries(graph):
    fork, add = graph.operations["stem_2_relu"], graph.operations["add"]
    assert sorted(map(len, fork.paths_to(add))) == [2, 6]
    assert [op.type for op in fork.upstream()] == ["conv2d", "batch_norm"]
    assert add.downstream()[-1].module == "head"
    pattern = fxq.Pattern("relu", fxq.Pattern("batch_norm", name="norm"))
    assert [found["norm"].module for found in pattern.search(graph)] == ["stem.1", "block.1"]


def test_the_factory_infers_outputs_and_constant_values(graph):
    first, second = (graph.add_operation("topk", [graph.outputs["output"]], k=3) for _ in range(2))
    doubled = graph.add_operation("mul", [graph.add_constant("ones", np.ones(3)), 2])

    assert first.name != second.name
    assert [(v.shape, v.dtype, v.output_index) for v in first.outputs] == [
        ((2, 3), torch.float32, 0),
        ((2, 3), torch.int64, 1),
    ]
    assert doubled.output.value.tolist() == [2, 2, 2]


def test_setting_an_attribute_infers_what_lies_downstream(graph, model):
    graph.operations["stem_0_conv2d"].attrs["stride"] = np.array([2, 2])
    model.stem[0].stride = (2, 2)
    assert graph.operations["add"].output.shape == (2, 16, 4, 4)
    torch.testing.assert_close(graph(X), model(X))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda g, op: op.attrs.update({"strides": 2}), "Valid: stride, padding"),
        (lambda g, op: op.attrs.update({"stride": "2"}), r"'stride' .* List\[int\]"),
        (lambda g, op: op.attrs.update({"stride": 2}), "'add' .*cannot work"),
        (lambda g, op: op.set_input(0, g.operations["add"].output), "its own result"),
        (lambda g, op: op.set_input(0, g.copy().inputs["image"]), "another graph"),
        (lambda g, op: g.add_operation("softmx", [op.output]), "Did you mean 'softmax'"),
        (lambda g, op: g.add_operation("softmax", [op.output]), "needs 'dim'"),
        (lambda g, op: g.add_operation("matmul", [op.output, torch.ones(3, 3)]), "cannot work"),
        (lambda g, op: g.insert_after(op.output, "flatten"), "cannot work"),
    ],
)
def test_an_edit_that_cannot_work_changes_nothing(graph, edit, message):
    before = repr(graph), list(graph.state_dict())
    with pytest.raises(fxq.FxqError, match=message):
        edit(graph, graph.operations["block_3_conv2d"])
    assert (repr(graph), list(graph.state_dict())) == before
    graph.validate()


def test_an_edited_graph_computes_the_edits_and_goes_on_into_quantize(graph, model, path):
    def edited(image):
        x = model.stem(image * 0.5)
        pooled = model.pool(x.tanh() + model.block(x)).flatten(1)
        return model.head(pooled), pooled

    graph.insert_after(graph.inputs["image"], "mul", [0.5])
    graph.insert_before(graph.operations["add"], 0, "tanh")
    graph.remove(graph.operations["relu"])
    graph.mark_output(graph.operations["flatten"].output, "features")

    torch.testing.assert_close(graph(X), edited(X))
    batches = images()
    check_export(edited, fxq.quantize(graph, batches), path, batches[0])


def test_adding_an_input_fills_a_vacant_bias(graph, model):
    graph.operations["block_0_conv2d"].add_input(graph.add_parameter("block.0.bias", torch.ones(16)))
    model.block[0].bias = nn.Parameter(torch.ones(16))
    torch.testing.assert_close(graph(X), model(X))


EDITS = [
    lambda graph, op, other: graph.insert_after(op.output, "tanh"),
    lambda graph, op, other: graph.insert_after(op.output, "sum", dim=[1], keepdim=True),
    lambda graph, op, other: graph.insert_before(op, 0, "mul", [torch.tensor(2.0)]),
    lambda graph, op, other: graph.remove(op),
    lambda graph, op, other: graph.replace(op.output, other.output),
    lambda graph, op, other: graph.mark_output(op.output),
    lambda graph, op, other: op.set_input(0, other.output),
    lambda graph, op, other: op.add_input(other.output),
    lambda graph, op, other: op.attrs.update({"stride": 2}),
]


@settings(max_examples=25)
@given(
    networks(),
    st.lists(st.tuples(st.sampled_from(EDITS), st.integers(0, 99), st.integers(0, 99)), min_size=4, max_size=12),
)
def test_any_sequence_of_edits_keeps_the_graph_valid(model, edits):
    graph = fxq.trace(model, x := torch.randn(SHAPE))
    for edit, *picks in edits:
        if operations := list(graph.operations.values()):
            with suppress(fxq.FxqError):
                edit(graph, *(operations[pick % len(operations)] for pick in picks))
        graph.validate()
    results = torch.utils._pytree.tree_leaves(graph(x))
    assert [result.shape for result in results] == [variable.shape for variable in graph.outputs.values()]


@torch.library.custom_op("fxq_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.T


project.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))


def test_a_registered_operator_is_quantized_saved_and_exported(path):
    fxq.register_operator(project, role="weighted", onnx=lambda x, weight: opset21.Gemm(x, weight, transB=1))
    model, batches = Lambda(lambda m, x: project(x, m.w), w=nn.Parameter(torch.randn(5, 6))), noise(8, 6)
    fxq.quantize(model, batches).save(path.with_suffix(".fxq"))
    quantized = fxq.load(path.with_suffix(".fxq"))

    assert types_of(quantized.graph) == ["quantize", "quantize", "fxq_tests.project"]
    check_export(model, quantized, path, batches[0])
