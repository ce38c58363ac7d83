"""Converted models in PyTorch itself, beside float and torchao."""

import copy
import importlib.util
import io
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import nn

import fxq
from benchmarks.measuring import over_first, seconds, sqnr
from benchmarks.workloads import WORKLOADS

_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT, _GENERATED = 32, 48


def _megabytes(model: nn.Module) -> float:
    torch.save(model.state_dict(), file := io.BytesIO())
    return file.tell() / 1e6


def _by_torchao(model: nn.Module) -> dict[str, nn.Module]:
    """Its one call for eager models. That quantizes linear layers alone."""
    if not importlib.util.find_spec("torchao"):
        return {}
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(twin := copy.deepcopy(model), Int8DynamicActivationInt8WeightConfig())
    return {"torchao": twin}


@torch.no_grad()
def in_pytorch(data: Path, names: list[str], compiled: bool) -> None:
    """converted models, over the eager float model"""
    for name in names:
        work = WORKLOADS[name](data)
        models = {"fxq": fxq.quantize(work.model, work.calibration).convert(), **_by_torchao(work.model)}
        sizes, batch = (
            {label: _megabytes(own) / _megabytes(work.model) for label, own in models.items()},
            work.evaluation[0],
        )
        if compiled:
            models |= {
                f"{label}, compiled": torch.compile(own) for label, own in {"float": work.model, **models}.items()
            }
        ratios = over_first(*(partial(own, *batch) for own in (work.model, *models.values())))
        for (label, own), ratio in zip(models.items(), ratios, strict=True):
            size = f", size {sizes[label]:.2f}" if label in sizes else ""
            print(
                f"{name}, {label}: latency {ratio:.2f}, {sqnr(work.model(*batch), own(*batch)):.1f} dB{size}",
                flush=True,
            )


@torch.no_grad()
def tokens_in_pytorch() -> None:
    """SmolLM2's size and tokens a second at w4, beside bfloat16"""
    model = transformers.AutoModelForCausalLM.from_pretrained(_LANGUAGE_MODEL, dtype=torch.bfloat16)
    prompt = torch.randint(1000, (2, _PROMPT))
    models = {"bfloat16": model, "w4": fxq.quantize(model, [prompt], scheme="w4", effort="fast").convert()}
    lengths = {"max_new_tokens": _GENERATED, "min_new_tokens": _GENERATED, "do_sample": False}
    times = [[seconds(partial(own.generate, prompt[:1], **lengths)) for own in models.values()] for _ in range(4)]
    for (label, own), best in zip(models.items(), map(min, zip(*times, strict=True)), strict=True):
        print(f"{label}: {_megabytes(own):.0f} MB, {_GENERATED / best:.1f} tokens a second")
