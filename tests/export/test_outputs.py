"""Files with only some of a model's outputs."""

import onnx
import pytest
from torch import nn

import fxq
from tests.support import Lambda, noise, run, sqnr


def heads():
    layers = {name: nn.Linear(8, width) for name, width in (("stem", 8), ("boxes", 4), ("scores", 3), ("extra", 77))}

    def forward(m, x):
        return {"boxes": m.boxes(y := m.stem(x).relu()), "scores": m.scores(y), "extra": m.extra(y), "features": y}

    return Lambda(forward, **layers)


@pytest.mark.parametrize("make", [fxq.quantize, fxq.prepare_qat])
@pytest.mark.sampled(2)
def test_the_file_has_the_named_outputs_and_no_weights_of_others(make, path):
    quantized = make(model := heads(), batches := noise(16, 8), scheme="w8a8", effort="fast").eval()
    quantized.export(path, outputs=["scores", "boxes"])
    graph, wanted = onnx.load(path).graph, model(batches[0])
    assert [output.name for output in graph.output] == ["scores", "boxes"]
    assert not any(77 in tensor.dims for tensor in graph.initializer)
    assert sqnr([wanted["scores"], wanted["boxes"]], run(path, batches[0])) > 25
    assert not fxq.verify(quantized, path, batches).is_wrong
    assert quantized(batches[0]).keys() == wanted.keys()


@pytest.mark.parametrize(("outputs", "message"), [(["box"], "Valid: boxes"), ("boxes", "list"), ([], "list")])
def test_wrong_names_are_refused(outputs, message, path):
    with pytest.raises(fxq.FxqError, match=message):
        fxq.QuantizedModel(fxq.trace(heads(), noise(2, 8)[0])).export(path, outputs=outputs)
