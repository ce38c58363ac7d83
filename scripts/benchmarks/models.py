"""Hybrids, speech and segmentation. These show that a kind of model works; no task score is measured."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import fxq
from benchmarks.measuring import sqnr
from benchmarks.workloads import IMAGENET, read_images
from fxq.api.targets import BACKENDS

# A name, the float module, its quantized form, and an input that calibration did not see.
Part = tuple[str, nn.Module, fxq.QuantizedModel, Any]


def _images(data: Path) -> tuple[list[Tensor], Tensor]:
    seen, unseen = (
        read_images(data / "imagenet1k" / split, *IMAGENET, 32)[0] for split in ("calibration", "evaluation")
    )
    return [batch for (batch,) in seen], unseen[0][0]


def _with_fitted_norms(model: nn.Module, batches: list[Tensor]) -> nn.Module:
    """A BatchNorm's initial statistics let the signal die out. Fitted ones with no shift make a random network chaotic:
    it amplifies any error from layer to layer (Yang et al., "A Mean Field Theory of Batch Normalization", ICLR 2019).
    """
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.ones_(norm.bias)
    torch.optim.swa_utils.update_bn(batches, model)
    return model.eval()


def _convnext(data: Path) -> Iterator[Part]:
    model, (seen, unseen) = timm.create_model("convnext_tiny", ls_init_value=0.5).eval(), _images(data)
    yield "random weights", model, fxq.quantize(model, seen), unseen


def _wav2vec2(_: Path) -> Iterator[Part]:
    def tones(seconds: float) -> Tensor:
        time, pitches = torch.arange(int(16000 * seconds)) / 16000, 100 + 2000 * torch.rand(2, 12, 1) ** 2
        waves = ((2 * torch.pi * pitches * time).sin() * (pitches / 80 * time).sin().relu()).sum(1)
        return (waves := waves + 0.05 * torch.randn_like(waves)) / waves.std()

    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    yield "synthetic tones", model, fxq.quantize(model, [tones(1 + index / 8) for index in range(8)]), tones(2.5)


def _lraspp(data: Path) -> Iterator[Part]:
    seen, unseen = _images(data)
    model = _with_fitted_norms(torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None), seen)
    quantized = fxq.quantize(model, seen, dynamic_shapes={"input": [0, 2, 3]})
    yield "random weights, at 256 by 320", model, quantized, F.interpolate(unseen, (256, 320), mode="bilinear")


MODELS: dict[str, Callable[[Path], Iterator[Part]]] = {
    build.__name__[1:]: build for build in (_convnext, _wav2vec2, _lraspp)
}


@torch.no_grad()
def other_models(data: Path, names: list[str]) -> None:
    """the SQNR of each output of models beyond classifiers, in ONNX Runtime and simulated"""
    for name in names or MODELS:
        torch.manual_seed(0)
        for label, model, quantized, x in MODELS[name](data):
            with tempfile.TemporaryDirectory() as folder:
                quantized.export(path := Path(folder, "model.onnx"))
                actual = BACKENDS["onnxruntime"].open(path)(tree_leaves(x))
            results = zip(
                quantized.graph.outputs, tree_leaves(model(x)), actual, tree_leaves(quantized(x)), strict=True
            )
            figures = (
                f"{output} {sqnr(want, got):.1f} dB ({sqnr(want, own):.1f})" for output, want, got, own in results
            )
            print(f"{name}, {label}: {', '.join(figures)}", flush=True)
