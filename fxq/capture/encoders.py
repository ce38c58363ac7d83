"""Without gradients, `nn.TransformerEncoder` skips padded positions and gives zeros there. Traced, it does not."""

import torch
from torch import Tensor, nn

from fxq.capture.calls import with_forward


def zero_padded_positions(model: object) -> None:
    """From now on its encoders give in eval mode what they give without gradients. Call it on a copy."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        is_stock = isinstance(module, nn.TransformerEncoder) and type(module).forward is nn.TransformerEncoder.forward
        skips = is_stock and getattr(module, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
        if skips and "forward" not in vars(module):
            vars(module)["forward"] = with_forward(module, _forward)


def _forward(
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    if encoder.layers[0].training or src.dim() != 3 or mask is not None or src_key_padding_mask is None:
        return nn.TransformerEncoder.forward(encoder, src, mask, src_key_padding_mask, is_causal)
    is_real = src_key_padding_mask.logical_not()
    is_skipped = torch.arange(src.shape[1], device=src.device) >= is_real.sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True):  # it then skips only in batches whose padding is all at the end
        is_skipped = is_skipped & ((is_skipped & is_real).sum() == 0)
    else:
        src_key_padding_mask = is_skipped
    values = src
    for layer in encoder.layers:
        values = layer(values, src_mask=None, is_causal=is_causal is True, src_key_padding_mask=src_key_padding_mask)
    values = values.masked_fill(is_skipped.unsqueeze(2), 0.0)
    return values if encoder.norm is None else encoder.norm(values)
