"""The faster of PyTorch's two kernels for a float linear layer on the CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._support import internals
from fxq._support.deferred import is_vast

# With AVX-512, oneDNN is faster at a large product: MKL uses narrower vectors on AMD.
_PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEWEST_ROWS, _FEWEST_WEIGHTS = 64, 1 << 17


def fast_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits_onednn(input, weight, bias):
        return internals.onednn_linear(input, weight, bias)
    return F.linear(input, weight, bias)


def _suits_onednn(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        _PREFERS_ONEDNN
        and not (torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
        and input.is_cpu
        and not is_vast(weight)
        and input.dtype == weight.dtype == torch.float32
        and weight.dim() == 2
        and (bias is None or bias.shape == weight.shape[:1])
        and input.shape[:-1].numel() >= _FEWEST_ROWS
        and weight.numel() >= _FEWEST_WEIGHTS
    )
