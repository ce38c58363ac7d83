import onnx
import pytest
import torch

import fxq
from tests.hard_models import CASES
from tests.support import outputs, run, sqnr


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(2)
def test_is_right_in_the_runtime_and_after_loading_or_is_refused(name, path):
    case = CASES[name]()
    if case.expect == "refuses":
        with pytest.raises(fxq.FxqError):
            fxq.quantize(case.model, case.batches)
        return
    batches = [*case.batches, *(tuple(t[:size] for t in case.batches[0]) for size in (1, 3))]
    reference = outputs(case.model, batches)

    quantized = fxq.quantize(case.model, case.batches)
    quantized.export(path)
    quantized.save(path.with_suffix(".fxq"))

    onnx.checker.check_model(path, full_check=True)
    assert sqnr(reference, outputs(case.model, batches)) == torch.inf
    simulated = outputs(quantized, batches)
    assert sqnr(simulated, outputs(fxq.load(path.with_suffix(".fxq")), batches)) == torch.inf
    for want, predicted, got in zip(reference, simulated, outputs(lambda *b: run(path, *b), batches), strict=True):
        assert min(sqnr(want, predicted), db := sqnr(want, got)) >= 20
        assert sqnr(predicted, got) > db + 1 or db > 60 or want[0].dtype != torch.float32
