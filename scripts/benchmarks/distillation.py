"""Fine-tuning a 4-bit DistilBERT on a few thousand sentences, toward its float self."""

import copy
import random
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxq
from benchmarks import workloads
from benchmarks.measuring import in_runtime, sqnr

_BATCH, _WARM_UP = 32, 3
_WEIGHT_OF_LOGITS = 0.02


class _WithStates(nn.Module):
    """In training it gives each block's output too: two logits say too little about 40 million weights."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = copy.deepcopy(classifier)
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0  # its noise would drown the error that is to be learned

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        result = self.classifier(input_ids=input_ids, attention_mask=attention_mask, output_hidden_states=self.training)
        return (result.logits, torch.stack(result.hidden_states[1:])) if self.training else result.logits


def fine_tuning(data: Path, steps: int) -> None:
    """distilbert_sst2 at w4a4 in ONNX Runtime, before and after training"""
    torch.manual_seed(0)
    work = workloads.WORKLOADS["distilbert_sst2"](data)
    with torch.no_grad():
        reference = [work.model(*batch) for batch in work.evaluation]

    def measured(quantized: fxq.QuantizedModel) -> str:
        actual = in_runtime(quantized, work.evaluation)
        return f"{work.score(actual):.2f}%, {sqnr(reference, actual):.1f} dB"

    print(f"Float: {work.score(reference):.2f}%")
    untrained = fxq.quantize(work.model, work.calibration, scheme="w4a4")
    print(f"After post-training quantization: {measured(untrained)}", flush=True)

    teacher = _WithStates(work.model.inner).train()
    student = fxq.prepare_qat(teacher, work.calibration, scheme="w4a4")
    batches = _spliced([sentence for sentence, _ in workloads.sst2(data, "train")], steps)
    start = time.perf_counter()
    _distil(student, teacher, batches)
    minutes = (time.perf_counter() - start) / 60
    print(f"After {steps} steps of distillation, in {minutes:.1f} minutes: {measured(student.eval())}")


def _spliced(sentences: Sequence[str], count: int) -> list[workloads.Batch]:
    """Batches of new sentences, each from two halves. The model is sure of those that it was trained on."""
    chance = random.Random(0)
    pairs = (map(str.split, chance.sample(sentences, 2)) for _ in range(count * _BATCH))
    texts = [" ".join(first[: (len(first) + 1) // 2] + second[len(second) // 2 :]) for first, second in pairs]
    ids, mask = map(torch.cat, zip(*workloads.tokenize(workloads.DISTILBERT, texts), strict=True))
    lengths = mask.sum(1)
    alike = lengths.argsort(stable=True).split(_BATCH)  # so that little time goes into padding
    batches = [tuple(tensor[rows, : lengths[rows].max()] for tensor in (ids, mask)) for rows in alike]
    return chance.sample(batches, count)


def _distil(student: nn.Module, teacher: nn.Module, batches: Sequence[workloads.Batch]) -> None:
    student.model.classifier.distilbert.embeddings.requires_grad_(False)
    groups = [{"params": [own], "lr": _rate(name, own)} for name, own in student.named_parameters()]
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARM_UP, 1 - step / len(batches))
    )
    for ids, mask in batches:
        with torch.no_grad():
            wanted_logits, wanted_states = teacher(ids, mask)
        logits, states = student(ids, mask)
        states, wanted_states = states[:, mask.bool()], wanted_states[:, mask.bool()]
        loss = F.mse_loss(states, wanted_states) / wanted_states.square().mean()
        optimizer.zero_grad()
        (loss + _WEIGHT_OF_LOGITS * F.mse_loss(logits, wanted_logits)).backward()
        optimizer.step()
        schedule.step()


def _rate(name: str, parameter: Tensor) -> float:
    """Weights move slowest, since each that crosses to another code undoes some of the careful rounding."""
    if name.endswith("log_gain"):
        return 5e-4
    return 3e-4 if parameter.dim() == 1 else 1e-5
