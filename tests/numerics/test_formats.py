import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from fxq import Format, FxqError
from fxq.numerics.formats import fake_quantize, fit_grid, quantize
from fxq.numerics.pairs import kernel_rows, limit_pairs, pair_sums

formats = st.builds(Format, st.integers(2, 16), symmetric=st.booleans())
ends = st.floats(-1e6, 1e6)


@given(formats, ends, ends)
def test_a_grid_holds_zero_and_covers_its_range(format, one, other):
    values = torch.linspace(min(one, other), max(one, other), 50)
    scale, zero_point = fit_grid(format, *values.aminmax())
    assert fake_quantize(torch.zeros(()), scale, zero_point, format) == 0
    assert (fake_quantize(values, scale, zero_point, format) - values).abs().max() <= scale * 0.52


def test_ties_round_as_in_onnx():
    scale, zero_point = np.float32(0.37), np.uint8(101)
    values = (np.arange(-300, 300, dtype=np.float32) + 0.5) * scale
    node = onnx.helper.make_node("QuantizeLinear", ["x", "s", "z"], ["y"])
    [expected] = ReferenceEvaluator(node).run(None, {"x": values, "s": np.array(scale), "z": np.array(zero_point)})
    assert quantize(*map(torch.tensor, (values, scale, zero_point)), Format()).tolist() == expected.tolist()


def test_gradients_are_those_of_learned_step_size_quantization():
    values, scale = torch.tensor([-9.0, 0.7, 1.3, 9.0], requires_grad=True), torch.tensor(0.5, requires_grad=True)
    fake_quantize(values, scale, torch.tensor(0.0), Format(4, symmetric=True)).sum().backward()
    assert values.grad.tolist() == [0, 1, 1, 0]
    assert scale.grad.item() == pytest.approx(-8 + (1 - 1.4) + (3 - 2.6) + 7)


def test_limited_pairs_cannot_overflow_16_bits():
    codes = torch.randint(-127, 128, (6, 5, 3, 3)).float()
    assert pair_sums(kernel_rows(codes)).abs().max() * 255 > 2**15
    assert pair_sums(kernel_rows(limit_pairs(codes))).abs().max() * 255 < 2**15


@pytest.mark.parametrize("fields", [{"bits": 1}, {"bits": 17}, {"bits": 4.0}, {"granularity": "row"}])
def test_impossible_formats_are_refused(fields):
    with pytest.raises(FxqError):
        Format(**fields)
