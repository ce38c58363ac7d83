"""Every hard model, for every target and scheme. The quick suite draws from one diagonal of that matrix."""

import pytest

import fxq
from fxq.api.targets import BACKENDS
from fxq.onnx.backend import OnnxBackend
from tests.backends import rules
from tests.backends.test_conformance import UNRESTRICTED
from tests.hard_models import CASES
from tests.support import outputs, run, sqnr

CHOICES = [
    (name, scheme)
    for name, backend in BACKENDS.items()
    if isinstance(backend, OnnxBackend)
    for scheme in backend.target.schemes or (UNRESTRICTED if name == "onnxruntime" else ["w8a8"])
]
MODELS = [name for name, make in CASES.items() if make().expect != "refuses"]
BY_BOTH = ["bn_batch_statistics", "half_precision", "inplace_through_alias", "padded_pooling"]
REFUSED = {
    "ncnn": [*BY_BOTH, "nested_outputs", "shape_arithmetic"],
    "qnn-int": [*BY_BOTH, "lstm_bidirectional", "slice_assignment"],
}
MATRIX = [
    pytest.param(model, *choice, marks=() if (row - column) % len(MODELS) == 0 else pytest.mark.exhaustive)
    for row, model in enumerate(MODELS)
    for column, choice in enumerate(CHOICES)
    if model not in REFUSED.get(choice[0], ())
]


@pytest.mark.filterwarnings("ignore::fxq.AccuracyWarning")
@pytest.mark.parametrize(("model", "target", "scheme"), MATRIX)
@pytest.mark.sampled(4)
def test_the_file_keeps_the_rules_and_computes_the_simulation(model, target, scheme, path):
    case = CASES[model]()
    try:
        quantized = fxq.quantize(case.model, case.batches, target=target, scheme=scheme)
    except fxq.FxqError as error:
        if (target, scheme) in (("ncnn", "w8a8"), ("tensorrt", "fp8")) and "nothing to quantize" in str(error):
            pytest.skip("the runtime has a kernel for none of its layers")
        raise
    quantized.export(path)
    rules.check(target, path)

    def in_runtime(*inputs):
        return BACKENDS[target].open(path)(inputs) if target == "ncnn" else run(path, *inputs, optimize=False)

    wanted, simulated, actual = (outputs(call, case.batches) for call in (case.model, quantized, in_runtime))
    margin = 3 if target == "tensorrt" else 10  # in float16, some values round the other way
    assert sqnr(simulated, actual) >= sqnr(wanted, actual) + margin


def test_ncnn_refuses_a_model_that_has_only_a_transposed_convolution():
    case = CASES["bn_grouped_deconv"]()
    with pytest.raises(fxq.FxqError, match="the target does not quantize its kind"):
        fxq.quantize(case.model, case.batches, target="ncnn")
