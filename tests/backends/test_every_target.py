"""Every hard model, for every target and scheme. The quick suite runs a sample; `scripts/check-targets` runs all."""

import functools

import pytest

import fxq
from fxq.api.targets import BACKENDS
from tests.backends import rules
from tests.hard_models import CASES
from tests.support import outputs, run, sqnr

UNRESTRICTED = ["w8a8", "w4a8", "w4a4", "w8a16", "w8a8-dynamic", "w8", "w4", "fp8", "fp8-e5m2"]
CHOICES = [
    (name, scheme)
    for name, backend in BACKENDS.items()
    for scheme in backend.target.schemes or (UNRESTRICTED if name == "onnxruntime" else ["w8a8"])
]
MODELS = [name for name, make in CASES.items() if make().expect != "refuses"]
REFUSED = {
    "ncnn": [
        "bn_batch_statistics", "half_precision", "inplace_through_alias", "nested_outputs", "padded_pooling",
        "shape_arithmetic",
    ],
    "qnn-int": [
        "bn_batch_statistics", "half_precision", "inplace_through_alias", "lstm_bidirectional", "padded_pooling",
        "slice_assignment",
    ],
}  # fmt: skip
MATRIX = [
    pytest.param(model, *choice, marks=() if (row - column) % len(MODELS) == 0 else pytest.mark.exhaustive)
    for row, model in enumerate(MODELS)
    for column, choice in enumerate(CHOICES)
    if model not in REFUSED.get(choice[0], ())
]


@functools.cache
def traced(name):
    case = CASES[name]()
    return case, fxq.trace(case.model, case.batches[0])


@pytest.mark.filterwarnings("ignore::fxq.AccuracyWarning")
@pytest.mark.parametrize(("model", "target", "scheme"), MATRIX)
@pytest.mark.sampled(2)
def test_the_file_keeps_the_rules_and_computes_the_simulation(model, target, scheme, path):
    case, graph = traced(model)
    try:
        quantized = fxq.quantize(graph, case.batches, target=target, scheme=scheme)
    except fxq.FxqError as error:
        if (target, scheme) in (("ncnn", "w8a8"), ("tensorrt", "fp8")) and "nothing to quantize" in str(error):
            pytest.skip("the runtime has a kernel for none of its layers")
        raise
    quantized.export(path)
    rules.check(target, path)

    def in_ncnn(*inputs):
        return BACKENDS["ncnn"].open(path)(inputs)

    actual = outputs(in_ncnn if target == "ncnn" else functools.partial(run, path, optimize=False), case.batches)
    margin = 3 if target == "tensorrt" else 10  # in float16, some values round the other way
    assert sqnr(outputs(quantized, case.batches), actual) >= sqnr(outputs(case.model, case.batches), actual) + margin


def test_ncnn_refuses_a_model_that_has_only_a_transposed_convolution():
    case, graph = traced("bn_grouped_deconv")
    with pytest.raises(fxq.FxqError, match="the target does not quantize its kind"):
        fxq.quantize(graph, case.batches, target="ncnn")
