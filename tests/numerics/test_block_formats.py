import pickle

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxq import Format, FxqError, Scheme
from fxq.numerics.block_search import fit_blocks
from fxq.numerics.elements import two_to_a_byte
from fxq.numerics.formats import MXFP4, NVFP4, allowed_scale, fake_quantize, quantize, tensor_scale_for
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer, WeightQuantizer

BLOCKS = {"symmetric": True, "granularity": 32, "scale": "float16"}
Q4_0, Q5_0 = (Format(bits, **BLOCKS, signed_scale=True) for bits in (4, 5))
IQ4_NL = Format(4, **BLOCKS, signed_scale=True, levels=gguf.quants.IQ4_NL.kvalues)
FORMATS = [Q4_0, IQ4_NL, NVFP4, MXFP4, Format(4, **BLOCKS), Format(4, granularity=32, scale="bfloat16")]
ONE, ZERO = torch.ones(()), torch.zeros(())


def fitted(format, weight):
    quantizer = WeightQuantizer(format, weight.shape, 0)
    quantizer.set_range(*quantizer.grouped(weight).aminmax(dim=1))
    return quantizer


def test_float4_rounds_and_is_encoded_as_in_ml_dtypes():
    ties = torch.arange(-32, 33) / 4
    values = torch.cat([ties, ties.nextafter(ties - 1), ties.nextafter(ties + 1)])
    codes = quantize(values, ONE, ZERO, MXFP4)
    assert codes.tolist() == values.numpy().astype(ml_dtypes.float4_e2m1fn).astype(float).tolist()
    decoded = MXFP4.element.bit_patterns(codes).byte().numpy().view(ml_dtypes.float4_e2m1fn)
    assert decoded.astype(float).tolist() == codes.tolist()


@given(st.sets(st.integers(-128, 127).filter(lambda level: abs(level) > 1), min_size=6, max_size=6))
def test_a_table_rounds_to_the_nearest_level_and_moves_by_levels(others):
    format = Format(3, symmetric=True, levels=sorted({-1, 1, *others}))
    values, levels = torch.linspace(-150, 150, 1201), torch.tensor(format.levels).float()
    codes, element = quantize(values, ONE, ZERO, format), format.element
    assert (codes - values).abs().equal((levels[:, None] - values).abs().amin(0))
    assert levels[element.bit_patterns(codes)].equal(codes)
    assert element.moved(codes.clone(), element.steps_between(codes, codes.flip(0))).equal(codes.flip(0))


@pytest.mark.parametrize(
    ("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16), ("e4m3", ml_dtypes.float8_e4m3fn)]
)
def test_a_scale_is_the_nearest_of_its_type_and_never_zero_or_infinite(name, dtype):
    format, scales = Format(4, symmetric=True, granularity=32, scale=name), torch.logspace(-2.5, 2.5, 999)
    assert allowed_scale(format, scales).tolist() == scales.numpy().astype(dtype).astype(float).tolist()
    ends = allowed_scale(format, torch.tensor([0, 3.4e38])).numpy().astype(dtype).astype(float)
    assert ends[0] > 0 and np.isfinite(ends[1])


def test_signed_scales_give_the_blocks_of_gguf():
    weight = torch.randn(50, 32)
    weight[:, 0] = 1.2 * weight.abs().amax(1) * weight[:, 0].sign()  # or gguf would clip the other side
    for format, kind in (Q4_0, gguf.GGMLQuantizationType.Q4_0), (Q5_0, gguf.GGMLQuantizationType.Q5_0):
        expected = gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)
        # gguf picks the codes before it rounds the scale.
        assert (fitted(format, weight)(weight).numpy() == expected).mean() > 0.995


def test_gguf_decodes_the_positions_of_uneven_levels():
    quantizer = fitted(IQ4_NL, weight := torch.randn(50, 32))
    nibbles = IQ4_NL.element.bit_patterns(quantizer.codes(weight)).view(-1, 2, 16).mT.flatten(1)
    stored = torch.cat([quantizer.scale.half().view(torch.uint8), two_to_a_byte(nibbles).byte()], 1)
    assert (gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType.IQ4_NL) == quantizer(weight).numpy()).all()


@pytest.mark.parametrize("name", ["NVFP4", "MXFP4"])
def test_activations_round_as_in_compressed_tensors(name):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    values = (torch.randn(2, 200, 64) * torch.logspace(-1, 1, 200)[:, None]).bfloat16().float()  # rich in ties
    if name == "NVFP4":
        (quantizer := ActivationQuantizer(NVFP4)).set_range(*(values / 8).aminmax())  # so that some blocks saturate
    else:
        quantizer = DynamicQuantizer(MXFP4)
    args, divisor = preset_name_to_scheme(name, []).input_activations, 1 / quantizer.scale if name == "NVFP4" else None
    scale, zero_point = compute_dynamic_scales_and_zp(values, args, None, divisor)
    assert quantizer(values).equal(fake_quantize(values, scale, zero_point, args, global_scale=divisor))


@pytest.mark.parametrize(
    ("granularity", "rows"),
    [
        ("token", lambda x: x.flatten(0, 2)),
        ("pixel", lambda x: x.movedim(1, -1).flatten(0, 2)),
        ("sample", lambda x: x),
    ],
)
def test_each_token_pixel_or_sample_is_quantized_as_if_it_were_alone(granularity, rows):
    values = torch.randn(2, 5, 3, 4)
    alone = torch.stack(list(map(DynamicQuantizer(Format()), rows(values))))
    assert rows(DynamicQuantizer(Format(granularity=granularity))(values)).equal(alone)


def test_fused_layers_can_share_the_largest_tensor_scale():
    scales = torch.stack([fitted(NVFP4, torch.randn(32, 64) * size).scale for size in (0.003, 0.07, 1.9)])
    shared = tensor_scale_for(NVFP4, scales)
    assert (
        (scales / shared).numpy().astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * float(shared) == scales
    ).all()


@pytest.mark.parametrize("format", FORMATS, ids=str)
@settings(max_examples=15)
@given(st.floats(-3, 3), st.floats(-2, 2))
def test_the_search_beats_the_covering_scale_and_knows_its_error(format, magnitude, offset):
    weight, importance = (torch.randn(20, format.block) + offset) * 10**magnitude, torch.rand(format.block) ** 3
    weight[0] = 0
    scale, zero_point, predicted = fit_blocks(weight.T[None], format, importance[None, None])
    found = fake_quantize(weight, scale[0].T, zero_point[0].T, format)
    error, plain = ((rounded - weight).square() @ importance for rounded in (found, fitted(format, weight)(weight)))
    slack = 1e-5 * (weight.square() @ importance).max()
    assert scale.all() and error.sum() <= plain.sum() + slack and (error <= predicted.flatten() + slack).all()


def test_the_search_is_near_an_exhaustive_one():
    blocks, importance = torch.randn(1, 32, 200), torch.rand(1, 1, 32)
    scales = blocks.abs().amax(1, keepdim=True) * torch.linspace(-1.6, 1.6, 400).view(-1, 1, 1, 1)
    for format in Q4_0, IQ4_NL:
        errors = importance @ (fake_quantize(blocks, scales / format.highest, ZERO, format) - blocks).square()
        assert fit_blocks(blocks, format, importance).error.sum() < 1.03 * errors.amin(0).sum()


def test_a_pickled_table_is_built_again(monkeypatch):
    pickled = pickle.dumps(IQ4_NL)
    monkeypatch.setattr("fxq.numerics.formats.TABLES", {})
    assert pickle.loads(pickled).lowest == -127


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Format(2, symmetric=True, levels=(-2, 0, 1)), "4 rising levels"),
        (lambda: Format(2, symmetric=True, levels=(-2, 1, 0, 3)), "4 rising levels"),
        (lambda: Format(2, symmetric=True, levels=(-1, -0.5, 0.5, 1)), "integers"),
        (lambda: Format(2, levels=(-2, 0, 1, 3)), "symmetric=True"),
        (lambda: Format(4, scale="half"), "float16"),
        (lambda: Format(4, scale="e8m0", power_of_two=True), "Drop either"),
        (lambda: Format(4, **BLOCKS, tensor_scale=True), "e4m3"),
        (lambda: Format(4, granularity=32, signed_scale=True), "symmetric=True"),
        (lambda: Scheme(MXFP4, MXFP4), "dynamic=True"),
        (lambda: Scheme(NVFP4, NVFP4, dynamic=True), "calibrated"),
        (lambda: Scheme(Format(granularity="token")), "no tokens"),
    ],
)
def test_impossible_formats_are_refused(build, cause):
    with pytest.raises(FxqError, match=cause):
        build()
