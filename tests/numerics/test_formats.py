import decimal

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from fxq import Format, FxqError
from fxq.numerics.formats import fake_quantize, quantize, scale_and_zero_point
from fxq.numerics.pairs import limit_pairs

formats = st.builds(Format, st.integers(2, 16), symmetric=st.booleans())
ends = st.floats(-1e6, 1e6)


@given(formats, ends, ends)
def test_a_grid_holds_zero_and_covers_its_range(format, one, other):
    values = torch.linspace(min(one, other), max(one, other), 50)
    scale, zero_point = scale_and_zero_point(format, *values.aminmax())
    assert fake_quantize(torch.zeros(()), scale, zero_point, format) == 0
    assert (fake_quantize(values, scale, zero_point, format) - values).abs().max() <= scale * 0.52


def test_ties_round_as_in_onnx():
    scale, zero_point = np.float32(0.37), np.uint8(101)
    values = (np.arange(-300, 300, dtype=np.float32) + 0.5) * scale
    node = onnx.helper.make_node("QuantizeLinear", ["x", "s", "z"], ["y"])
    [expected] = ReferenceEvaluator(node).run(None, {"x": values, "s": np.array(scale), "z": np.array(zero_point)})
    assert quantize(*map(torch.tensor, (values, scale, zero_point)), Format()).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("rounding", "above_zero", "below_zero"),
    [
        ("half_even", decimal.ROUND_HALF_EVEN, decimal.ROUND_HALF_EVEN),
        ("half_up", decimal.ROUND_HALF_UP, decimal.ROUND_HALF_DOWN),  # decimal's "up" is away from zero
        ("half_down", decimal.ROUND_HALF_DOWN, decimal.ROUND_HALF_UP),
        ("half_toward_zero", decimal.ROUND_HALF_DOWN, decimal.ROUND_HALF_DOWN),
        ("half_away_from_zero", decimal.ROUND_HALF_UP, decimal.ROUND_HALF_UP),
        ("toward_zero", decimal.ROUND_DOWN, decimal.ROUND_DOWN),
        ("away_from_zero", decimal.ROUND_UP, decimal.ROUND_UP),
    ],
)
def test_rounding_modes_are_exact_at_and_beside_ties(rounding, above_zero, below_zero):
    ties = torch.arange(-9, 10) / 2
    values = torch.cat([ties, ties.nextafter(ties - 1), ties.nextafter(ties + 1)])
    expected = [decimal.Decimal(x).to_integral(above_zero if x > 0 else below_zero) for x in values.tolist()]
    format = Format(symmetric=True, rounding=rounding)
    assert quantize(values, torch.tensor(1.0), torch.tensor(0.0), format).tolist() == expected


@pytest.mark.parametrize(("exponent_bits", "dtype"), [(4, "FLOAT8E4M3FN"), (5, "FLOAT8E5M2")])
def test_float8_rounds_and_saturates_as_in_onnx(exponent_bits, dtype):
    values = torch.randn(2000) * torch.logspace(-6, 6, 2000)
    node = onnx.helper.make_node("QuantizeLinear", ["x", "s"], ["y"], output_dtype=getattr(onnx.TensorProto, dtype))
    [expected] = ReferenceEvaluator(node).run(None, {"x": values.numpy(), "s": np.array(0.25, np.float32)})
    format = Format(symmetric=True, exponent_bits=exponent_bits)
    assert quantize(values, torch.tensor(0.25), torch.tensor(0.0), format).tolist() == expected.astype(float).tolist()


def test_gradients_are_those_of_learned_step_size_quantization():
    values, scale = torch.tensor([-9.0, 0.7, 1.3, 9.0], requires_grad=True), torch.tensor(0.5, requires_grad=True)
    fake_quantize(values, scale, torch.tensor(0.0), Format(4, symmetric=True)).sum().backward()
    assert values.grad.tolist() == [0, 1, 1, 0]
    assert scale.grad.item() == pytest.approx(-8 + (1 - 1.4) + (3 - 2.6) + 7)


def test_limited_pairs_cannot_overflow_16_bits():
    def pairs(weight):  # as the kernel meets them: input channels innermost, and a zero after the last
        return torch.nn.functional.pad(weight.permute(0, 2, 3, 1).flatten(1), (0, 1)).unflatten(1, (-1, 2))

    codes = torch.randint(-127, 128, (6, 5, 3, 3)).float()
    before, after = pairs(codes), pairs(limit_pairs(codes))
    excess = (before.sum(2).abs() - 128).clamp(min=0)
    assert excess.any() and after.sum(2).abs().max() * 255 < 2**15
    assert (after - before).abs().sum(2).equal(excess), "no more is taken than must be"
    assert (after - before).abs().diff(dim=2).abs().max() <= 1, "both weights give alike"


@pytest.mark.parametrize("fields", [{"bits": 1}, {"bits": 17}, {"bits": 4.0}, {"granularity": "row"}])
def test_impossible_formats_are_refused(fields):
    with pytest.raises(FxqError):
        Format(**fields)
