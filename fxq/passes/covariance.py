"""The second moments of what each output of a layer sums over, from a sample of positions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._support.distributed import gathered, reduced
from fxq.execution.batches import Batch
from fxq.ir.layers import Layer

_PANEL = 128


class Covariance:
    """Of a layer's inputs, in the order of its flattened weight.

    A wide layer is cut into independent blocks of at most `widest` inputs, which bounds the memory, and the time of
    the work that is cubic in the width. `moments` has a matrix for each group and block. `drift` has the
    products of the inputs with the error that earlier layers cause in the output. Both are whole after `finish`.
    The width is a multiple of `unit`, so that no cut parts inputs that share a scale.
    """

    def __init__(self, layer: Layer, widest: int, rows_per_batch: int, unit: int = 1) -> None:
        self.inputs, self.groups = math.prod(layer.weight.shape[1:]), layer.groups
        self.width = unit * math.ceil(self.inputs / math.ceil(self.inputs / widest) / unit)
        self.blocks, self.unit = math.ceil(self.inputs / self.width), unit
        self.moments = layer.weight.value.new_zeros(layer.groups * self.blocks, self.width, self.width)
        self.rows = 0
        self.drift: Tensor | None = None
        self._rows_per_batch, self._random = rows_per_batch, torch.Generator().manual_seed(0)

    def update(self, layer: Layer, values: Tensor, batch: Batch, reference: Tensor | None = None) -> None:
        """`reference` is the float model's input, where `values` is the quantized one's."""
        if not values.numel():
            return
        state = self._random.get_state()
        blocks = self._sampled(layer, values, batch)
        for start in range(0, self.width, _PANEL):  # the lower triangle is enough, and little over half the work
            stop = start + _PANEL
            self.moments[:, start:stop, :stop].baddbmm_(blocks[..., start:stop].mT, blocks[..., :stop])
        self.rows += blocks.shape[1]
        if reference is not None:
            self._random.set_state(state)  # for the same positions
            weights = self.in_blocks(layer.weight.value.reshape(layer.groups, -1, self.inputs))
            drift = blocks.mT @ ((self._sampled(layer, reference, batch) - blocks) @ weights.mT)
            self.drift = drift if self.drift is None else self.drift + drift

    def finish(self) -> None:
        lower = reduced(self.moments).tril_()
        self.moments, self.rows = lower.add_(lower.tril(-1).mT), sum(gathered(self.rows))
        self.drift = None if self.drift is None else reduced(self.drift)

    def in_blocks(self, matrices: Tensor) -> Tensor:
        """From (groups, rows, inputs) to (groups * blocks, rows, width)."""
        spare = self.blocks * self.width - self.inputs
        padded = F.pad(matrices, (0, spare), value=0.0) if spare else matrices
        return padded.unflatten(2, (self.blocks, self.width)).transpose(1, 2).flatten(0, 1)

    def from_blocks(self, blocks: Tensor) -> Tensor:
        return blocks.unflatten(0, (-1, self.blocks)).transpose(1, 2).flatten(2)[..., : self.inputs]

    def _sampled(self, layer: Layer, values: Tensor, batch: Batch) -> Tensor:
        rows = self._patches(layer, values) if layer.kind == "conv" else self._some(batch.rows(values))
        return self.in_blocks(rows.reshape(len(rows), layer.groups, self.inputs).transpose(0, 1)).contiguous()

    def _pick(self, count: int, device: torch.device) -> Tensor:
        return torch.randperm(count, generator=self._random)[: self._rows_per_batch].to(device)

    def _some(self, rows: Tensor) -> Tensor:
        return rows if len(rows) <= self._rows_per_batch else rows[self._pick(len(rows), rows.device)]

    def _patches(self, layer: Layer, values: Tensor) -> Tensor:
        kernel, stride, padding, dilation = zip(*layer.windows, strict=True)
        images = (values if values.dim() == len(kernel) + 2 else values.unsqueeze(0)).movedim(1, -1)
        sizes = images.shape[1:-1]
        counts = [
            (size + 2 * margin - spacing * (taps - 1) - 1) // step + 1
            for size, taps, step, margin, spacing in zip(sizes, kernel, stride, padding, dilation, strict=True)
        ]
        picked = self._pick(len(images) * math.prod(counts), values.device)
        image, *outputs = torch.unravel_index(picked[:, None], (len(images), *counts))
        offsets = torch.unravel_index(torch.arange(math.prod(kernel), device=values.device), kernel)
        places = [
            output * step + offset * spacing - margin
            for output, offset, step, margin, spacing in zip(outputs, offsets, stride, padding, dilation, strict=True)
        ]
        # Padding the input would copy all of it for a few patches, so taps that fall outside are zeroed instead.
        inside = [place.clamp(0, size - 1) for place, size in zip(places, sizes, strict=True)]
        is_padding = (torch.stack(places) != torch.stack(inside)).any(0)
        pixel = image
        for place, size in zip(inside, sizes, strict=True):
            pixel = pixel * size + place
        return F.embedding(pixel, images.flatten(0, -2)).masked_fill_(is_padding[..., None], 0).mT
