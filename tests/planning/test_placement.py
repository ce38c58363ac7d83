import pytest
import torch
from torch import nn

import fxq
from tests.support import Lambda, SmallResNet, check_export, images, kernels, mlp, noise, small_bert, tokens


def weight_bits(quantized):
    layers = (op for op in quantized.graph.operations.values() if op.type in ("conv2d", "linear"))
    return {op.module: op["weight"].quantizer and op["weight"].quantizer.format.bits for op in layers}


def test_a_residual_network_stays_integer_from_end_to_end(path):
    fxq.quantize(SmallResNet(), images()).export(path)
    found = kernels(path)
    assert (found["QLinearConv"], found["QLinearAdd"], found["QGemm"], found["QuantizeLinear"]) == (3, 1, 1, 1)
    assert not found.keys() & {"DequantizeLinear", "Relu", "Conv"}


def test_a_transformer_has_integer_products_and_a_float_residual_stream():
    graph = fxq.quantize(small_bert(), [tokens(8) for _ in range(4)], effort="fast").graph
    for op in graph.operations.values():
        if op.type == "linear":
            assert op["input"].quantizer and op["weight"].quantizer and not op.output.quantizer
        elif op.type in ("add", "layer_norm"):
            assert not any(variable.quantizer for variable in op.inputs)
    assert all(variable.dtype.is_floating_point for variable in graph.variables.values() if variable.quantizer)


def test_first_and_last_layers_keep_eight_bits():
    quantized = fxq.quantize(SmallResNet(), images(), scheme="w4a8", effort="fast")
    assert weight_bits(quantized) == {"stem.0": 8, "block.0": 4, "block.3": 4, "head": 8}


def test_overrides_go_by_path_and_type_and_the_last_holds(path):
    model, batches = SmallResNet(), images()
    quantized = fxq.quantize(model, batches, overrides={nn.Conv2d: "w6a8", "block.*": "float", "block.3": "w7a8"})

    assert weight_bits(quantized) == {"stem.0": 6, "block.0": None, "block.3": 7, "head": 8}
    assert "Float (overridden): block.0" in quantized.summary()
    check_export(model, quantized, path, batches[0])


@pytest.mark.parametrize(("key", "message"), [("haed", "Did you mean 'head'"), (nn.Conv1d, "Did you mean 'Conv2d'")])
def test_an_override_that_matches_nothing_suggests_near_names(key, message):
    with pytest.raises(fxq.FxqError, match=message):
        fxq.quantize(SmallResNet(), images(), overrides={key: "float"})


def test_a_float_layer_between_quantized_ones_stays_float_in_the_runtime(path):
    fxq.quantize(SmallResNet(), images(), overrides={"block.0": "float"}, effort="fast").export(path)
    assert kernels(path)["QLinearConv"] == 2


def test_an_input_that_is_always_zero_leaves_the_bias_intact(path):
    model = Lambda(lambda m, x: m.net(x * 0) + x, net=mlp(6, 6, 6))
    check_export(model, fxq.quantize(model, noise(8, 6)), path, torch.randn(8, 6), least_db=40, nearer_db=0)
