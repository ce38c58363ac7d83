"""A file that computes something else is refused, and one that is right is kept."""

import importlib.util
import re

import onnx
import pytest
import torch
from torch import nn

import fxq
from fxq.onnx import translation
from tests.support import Lambda, check_export, images, mlp, noise, run, small_bert, sqnr, tokens

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("error::fxq.errors.NotRunWarning")


def curved():
    return Lambda(lambda m, x: m.b(m.a(x).sin().erf()), a=nn.Linear(16, 16), b=nn.Linear(16, 8))


@pytest.mark.parametrize("options", [{}, {"scheme": "w4"}, {"scheme": "w8a8-dynamic"}, {"target": "ncnn"}])
@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.sampled(3)
def test_a_wrong_operator_is_named_and_the_old_file_stays(options, is_loaded, path, monkeypatch):
    quantized = fxq.quantize(curved(), noise(8, 16), **options)
    if is_loaded:
        quantized.save(path)
        quantized = fxq.load(path)
    quantized.export(path)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    monkeypatch.setitem(translation.SPELLINGS, aten.erf.default, torch.tanh)
    with pytest.raises(fxq.FxqError, match=r"erf at support\.py:\d+\) wrongly"):
        quantized.export(path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before
    quantized.export(path, check=False)
    assert path.read_bytes() != before[path]


def test_a_fault_at_another_size_is_found(path, monkeypatch):
    model = Lambda(lambda m, x: m.conv(x).mean([2, 3]), conv=nn.Conv2d(3, 8, 1))
    quantized = fxq.quantize(model, images(), dynamic_shapes={"x": [0, 2, 3]})
    monkeypatch.setitem(translation.SPELLINGS, aten.mean.dim, lambda x, *_, **__: x.sum([2, 3]) / 64)
    quantized.export(path, sizes={"height": 8, "width": 8})
    with pytest.raises(fxq.FxqError, match=re.escape("wrongly, for x[1, 3, 7, 7]")):
        quantized.export(path)


def test_a_kernel_that_writes_something_else_is_refused(path):
    kernel = fxq.Kernel("table", fxq.Pattern("erf"), quantizes_inputs=True, write=lambda w, op, x: w.node("Tanh", x))
    with pytest.raises(fxq.FxqError, match="erf"):
        fxq.quantize(curved(), noise(8, 16), target=fxq.Target("mine", kernels=[kernel])).export(path)


def test_a_file_that_does_not_load_is_refused(path):
    kernel = fxq.Kernel("table", fxq.Pattern("erf"), quantizes_inputs=True, write=lambda w, op, x: w.node("Not", x))
    with pytest.raises(fxq.FxqError, match="would not load"):
        fxq.quantize(curved(), noise(8, 16), target=fxq.Target("mine", kernels=[kernel])).export(path)
    assert not path.exists()


def test_ties_among_quantized_values_are_no_fault(path):
    def best(m, x):
        order = m.a(x).flatten(1).topk(40).indices
        return m.b(x.flatten(1).gather(1, order % 192)), order

    fxq.quantize(Lambda(best, a=nn.Conv2d(3, 16, 1), b=nn.Linear(40, 4)), images(), scheme="w8a8").export(path)
    assert len(run(path, images()[0])) == 2


@pytest.mark.parametrize("cause", ["no runtime", "own domain", "random"])
def test_a_file_that_cannot_be_compared_is_kept_with_a_warning(cause, path, monkeypatch):
    model, target = curved(), "onnxruntime"
    if cause == "own domain":
        write = lambda w, op, x: w.node("Table", x, domain="mine")  # noqa: E731
        target = fxq.Target("mine", kernels=[fxq.Kernel("t", fxq.Pattern("erf"), quantizes_inputs=True, write=write)])
    if cause == "random":
        model = Lambda(lambda m, x: m.a(x) + 1e-3 * torch.randn_like(x), a=nn.Linear(16, 16))
    quantized, find = fxq.quantize(model, noise(8, 16), target=target), importlib.util.find_spec
    if cause == "no runtime":
        monkeypatch.setattr(
            importlib.util, "find_spec", lambda name, *rest: None if name == "onnxruntime" else find(name, *rest)
        )
    with pytest.warns(UserWarning, match="not compared with the simulation"):
        quantized.export(path)
    onnx.checker.check_model(path)


def test_a_saved_model_holds_none_of_the_users_data(path):
    fxq.quantize(mlp(16, 4), batches := noise(2, 16)).save(path)
    assert not any(row.numpy().tobytes() in path.read_bytes() for batch in batches for row in batch)


@pytest.mark.parametrize(("own", "wanted"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)])
@pytest.mark.sampled(2)
def test_inputs_and_outputs_take_the_type_that_is_asked_for(own, wanted, path):
    model, batches = mlp(32, 32, 8).to(own), [x.to(own) for x in noise(8, 32)]
    (quantized := fxq.quantize(model, batches)).export(path, float_type=wanted)
    [output] = run(path, batches[0].to(wanted))
    assert output.dtype == wanted and sqnr(model(batches[0]), output) > 25
    assert not fxq.verify(quantized, path, batches).is_wrong


@pytest.mark.parametrize(("dtype", "scheme"), [(torch.float32, "w8"), (torch.bfloat16, "w8a8"), (torch.bfloat16, "w4")])
@pytest.mark.sampled(2)
def test_verify_takes_weight_only_and_bfloat16_files(dtype, scheme, path):
    quantized = fxq.quantize(mlp(32, 32, 8).to(dtype), batches := [x.to(dtype) for x in noise(8, 32)], scheme=scheme)
    quantized.export(path)
    found = fxq.verify(quantized, path, batches)
    assert not found.is_wrong and found.sqnr > 25


@pytest.mark.exhaustive
def test_verify_meets_a_size_that_comes_late(path, monkeypatch):
    batches = [*images(8), *images(1, size=12)]
    quantized = fxq.quantize(Lambda(lambda m, x: m.conv(x).mean([2, 3]), conv=nn.Conv2d(3, 8, 1)), batches)
    monkeypatch.setitem(translation.SPELLINGS, aten.mean.dim, lambda x, *_, **__: x.sum([2, 3]) / 64)
    quantized.export(path, check=False)
    assert fxq.verify(quantized, path, batches).is_wrong and not fxq.verify(quantized, path, batches[:8]).is_wrong


def test_a_loaded_transformer_is_checked_on_made_up_tokens(path):
    fxq.quantize(small_bert(), [tokens(9) for _ in range(4)]).save(saved := path.with_suffix(".fxq"))
    fxq.load(saved).export(path)
    assert path.exists()


def test_a_grid_that_lies_on_the_ties_of_the_next_is_no_fault(path):
    def forward(m, x):
        x = m.first(x)
        return m.last(x * nn.functional.hardsigmoid(m.gate(x.mean((2, 3), keepdim=True))))

    model = Lambda(forward, first=nn.Conv2d(3, 64, 1), gate=nn.Conv2d(64, 64, 1), last=nn.Conv2d(64, 8, 1))
    model.gate.weight.data *= 10
    batches = images()
    fxq.quantize(model, batches, effort="fast").export(path)
    assert sqnr(model(batches[0]), run(path, batches[0])) > 25


def test_a_layer_that_reads_a_constant_is_no_fault(path):
    """As in a DETR's first decoder layer. Centred, its input is nothing but float32's rounding."""

    def forward(m, x):
        attended = (m.query(x) @ x.mT).softmax(-1) @ m.value(torch.zeros_like(x))
        return m.head(nn.functional.layer_norm(m.out(attended), (32,)) + x)

    model = Lambda(forward, **{name: nn.Linear(32, 32) for name in ("query", "value", "out", "head")})
    quantized = fxq.quantize(model, batches := noise(4, 12, 32))
    check_export(model, quantized, path, batches[0], least_db=30)
    assert not fxq.verify(quantized, path, batches).is_wrong
