import pickle
from dataclasses import replace

import onnx
import pytest
import torch
from torch import nn

import fxq
from fxq import stages
from tests.support import Lambda, SmallResNet, check_export, images, kernels, mlp, node_types, noise, run, sqnr

ONNXRUNTIME = fxq.Target.named("onnxruntime")


def write_silu(writer, op, x):
    return writer.node("Mul", x, writer.node("Sigmoid", x))


def with_kernels(*own, base=ONNXRUNTIME):
    return replace(base, name="mine", kernels=own)


def between_convolutions(function):
    return Lambda(lambda m, x: m.b(function(m.a(x))), a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(8, 4, 1))


def choice_for(quantized, type):
    return next(quantized.graph.plan[op] for op in quantized.graph.operations.values() if op.type == type)


def test_the_plan_names_the_kernels_that_the_runtime_runs(path):
    quantized = fxq.quantize(SmallResNet(), images())
    quantized.export(path)
    planned = list({choice.operations: choice.kernel for choice in quantized.graph.plan.values()}.values())
    for name, count in (("QLinearConv", 3), ("QLinearAdd", 1), ("QLinearGlobalAveragePool", 1)):
        assert planned.count(name) == kernels(path)[name] == count


@pytest.mark.parametrize(("cost", "expected"), [(2.0, "table"), (5.0, "float: table declines: a round trip")])
def test_a_slow_kernel_is_used_only_while_it_beats_a_round_trip(cost, expected):
    target = with_kernels(fxq.Kernel("table", fxq.Pattern("tanh"), cost=cost))
    quantized = fxq.quantize(between_convolutions(torch.tanh), images(), target=target, effort="fast")
    assert repr(choice_for(quantized, "tanh")).startswith(expected)


def test_the_plan_says_why_an_operation_is_float_and_is_saved(path):
    model = between_convolutions(lambda x: (x * 2).tanh())
    quantized = fxq.quantize(model, images(), overrides={"b": "float"}, target="openvino")
    quantized.graph.save(path)
    for graph in (quantized.graph, fxq.load(path), quantized.graph.copy(), pickle.loads(pickle.dumps(quantized.graph))):
        assert graph.plan.target.name == "openvino" and graph.plan == quantized.graph.plan
        assert graph.plan["b_conv2d"].reason == "overridden" and "no kernel" in graph.plan["tanh"].reason


def test_a_graph_remembers_its_target(path):
    graph = fxq.trace(mlp(8, 8, 4), (batches := noise(8, 8))[0])
    assert graph.plan is None
    stages.place(graph, target="tensorrt")
    stages.calibrate(graph, batches)
    graph.save(path)
    for own in (graph, fxq.load(path)):
        fxq.QuantizedModel(own).export(path)
        assert onnx.TensorProto.UINT8 not in {tensor.data_type for tensor in onnx.load(path).graph.initializer}


def test_the_plan_follows_an_edit():
    graph = fxq.quantize(SmallResNet(), images()).graph
    graph.insert_after(graph.operations["block_3_conv2d"].output, "tanh")
    assert graph.plan["block_3_conv2d"].kernel is None and graph.plan["stem_0_conv2d"].kernel == "QLinearConv"


def test_a_kernel_of_several_operators_has_no_quantizer_inside(path):
    model, batches = between_convolutions(lambda x: x * x.sigmoid()), images()
    gate = fxq.Kernel("gate", fxq.Pattern("mul", "x", fxq.Pattern("sigmoid", "x"), either_order=True))
    plain, fused = (fxq.quantize(model, batches, target=own) for own in (ONNXRUNTIME, with_kernels(gate)))
    assert plain.graph.operations["mul"]["other"].quantizer and not fused.graph.operations["mul"]["other"].quantizer
    assert choice_for(fused, "mul").operations == ("sigmoid", "mul") and "1 x gate" in fused.summary()
    check_export(model, fused, path, batches[0], least_db=25)


def test_a_kernel_writes_its_own_nodes_and_a_loaded_model_asks_for_it(path):
    def write(writer, op, x):
        return writer.node("Max", x, writer.node("Mul", x, writer.constant(op["negative_slope"])))

    model, batches = between_convolutions(nn.LeakyReLU(0.25)), images()
    target = with_kernels(fxq.Kernel("larger", fxq.Pattern("leaky_relu"), write=write))
    check_export(model, quantized := fxq.quantize(model, batches, target=target), path, batches[0], least_db=25)
    assert node_types(path)["Max"] == 1 and "LeakyRelu" not in node_types(path)

    written = path.read_bytes()
    quantized.save(saved := path.with_suffix(".fxq"))
    with pytest.raises(fxq.FxqError, match="'larger' writes its own nodes"):
        (loaded := fxq.load(saved)).export(path)
    loaded.target = target
    loaded.export(path)
    assert path.read_bytes() == written


def test_a_kernel_may_hold_a_layer(path):
    def write(writer, op, x):
        linear = op.parents[0]
        weight, bias = (writer.constant(linear[name]) for name in ("weight", "bias"))
        return writer.node("Tanh", writer.node("Gemm", x, weight, bias, transB=1))

    model, batches = nn.Sequential(nn.Linear(16, 16), nn.Tanh()), noise(8, 16)
    kernel = fxq.Kernel("dense", fxq.Pattern("tanh", fxq.Pattern("linear")), output_range=(-1, 1), write=write)
    quantized = fxq.quantize(model, batches, target=with_kernels(kernel))
    check_export(model, quantized, path, batches[0], least_db=28)
    assert (run(path, batches[0])[0] * 128).frac().eq(0).all() and node_types(path)["Gemm"] == 1


def test_a_kernel_that_quantizes_its_inputs_needs_no_weight(path):
    model, batches = Lambda(lambda m, x: m.fc(x).tanh() @ x.mT, fc=nn.Linear(16, 16)), noise(4, 6, 16)
    kernel = fxq.Kernel("product", fxq.Pattern("matmul"), quantizes_inputs=True, output="float")
    check_export(model, fxq.quantize(model, batches, target=with_kernels(kernel)), path, batches[0], least_db=28)
    assert not {"MatMul", "FusedMatMul"} & kernels(path).keys()


def test_a_kernel_that_declines_gives_its_reason():
    kernel = fxq.Kernel("table", fxq.Pattern("tanh", name="op"), check=lambda op: "the table is full")
    quantized = fxq.quantize(between_convolutions(torch.tanh), images(), target=with_kernels(kernel))
    assert choice_for(quantized, "tanh").reason == "table declines: the table is full"


def test_a_kernel_trains():
    kernel = fxq.Kernel("silu", fxq.Pattern("silu"), write=write_silu)
    trainable = fxq.prepare_qat(between_convolutions(nn.SiLU()), batches := images(), target=with_kernels(kernel))
    assert choice_for(trainable, "silu").kernel == "silu"
    assert sqnr(trainable.eval()(batches[0]), trainable.graph(batches[0])) > 60


@pytest.mark.parametrize(
    "make",
    [
        lambda: fxq.Kernel("k", "tanh"),
        lambda: fxq.Kernel("k", fxq.Pattern("tanh"), output="int"),
        lambda: fxq.Kernel("k", fxq.Pattern("tanh"), output_range=(1, 2)),
        lambda: with_kernels(fxq.Kernel("QLinearAdd", fxq.Pattern("tanh"))),
        lambda: with_kernels("tanh"),
    ],
)
def test_impossible_kernels_are_refused(make):
    with pytest.raises(fxq.FxqError):
        make()
