import numpy as np
import onnx
import pytest
import torch

from fxq import Format
from fxq.numerics.elements import one_to_a_byte


@pytest.mark.parametrize("symmetric", [False, True])
def test_4_bit_codes_are_packed_as_in_onnx(symmetric):
    element = Format(4, symmetric=symmetric).element
    codes = torch.arange(element.lowest, element.highest)[None].float()  # an odd number of them
    packed, zero_point = element.pack(codes, torch.zeros(()))
    unsigned = (codes - element.lowest).numpy().astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.UINT4))
    assert packed.numpy().tobytes() == onnx.numpy_helper.from_array(unsigned).raw_data
    assert (one_to_a_byte(packed, 15).float() - zero_point).equal(codes)


@pytest.mark.parametrize(
    "format",
    [
        *(Format(bits, symmetric=symmetric) for bits in (3, 8, 12, 16) for symmetric in (False, True)),
        *(Format(symmetric=True, exponent_bits=bits) for bits in (4, 5)),
    ],
    ids=str,
)
def test_the_onnx_type_holds_every_level(format):
    element = format.element
    levels = element.round(torch.linspace(element.lowest, element.highest, 1000)).numpy()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, element.onnx_type(packed=True)))
    assert (levels.astype(dtype).astype(np.float32) == levels).all()
