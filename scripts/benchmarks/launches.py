"""Kernel launches and waits for the host, which on a GPU cost more than the arithmetic of quantizing."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fxq

_WAITING = ("_local_scalar_dense", "bincount", "equal", "histc", "masked_select", "nonzero", "_unique2")
_WARM_UP, _COUNTED = 4, 12  # batches


def is_stand_in() -> bool:
    return "cuda_stand_in" in sys.modules


class Counting(TorchDispatchMode):
    """Counts the operators that compute on the GPU, those that make the host wait, and any in double precision."""

    def __init__(self) -> None:
        super().__init__()
        self.launches, self.waits, self.float64 = 0, 0, Counter[str]()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), operator._opname
        tensors = [value for value in tree_leaves((args, kwargs, result)) if type(value) in (Tensor, nn.Parameter)]
        on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
        if on_gpu and not operator.is_view and not name.startswith(("empty", "_unsafe_view")):
            self.launches += 1
            self.waits += name in _WAITING or any(tensor.is_cpu and tensor.dim() for tensor in tensors)
            self.float64.update(name for tensor in on_gpu if tensor.dtype == torch.float64)
        return result


def _workloads() -> Iterator[tuple[str, nn.Module, Callable[[], tuple[Tensor, ...]]]]:
    """Counts depend neither on the weights nor on the size of the inputs."""
    import torchvision
    import transformers

    yield "ResNet-18", torchvision.models.resnet18(), lambda: (torch.randn(4, 3, 32, 32),)
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    config = transformers.BertConfig(vocab_size=1000, **sizes)
    mask = (torch.arange(8) < torch.tensor([[8], [6], [4], [3]])).long()
    yield "MiniLM", transformers.BertModel(config), lambda: (torch.randint(1000, mask.shape), mask)


def _calibration(model: nn.Module, batches: list[tuple[Tensor, ...]], effort: str) -> tuple[float, float]:
    """For each batch that `quantize` reads."""

    def counted() -> Iterator[tuple[Tensor, ...]]:
        yield from batches[:_WARM_UP]
        with counts:
            yield from batches[_WARM_UP:]

    counts = Counting()
    fxq.quantize(model, counted(), effort=effort, progress=False)
    return counts.launches / _COUNTED, counts.waits / _COUNTED


def _step(model: nn.Module, batch: tuple[Tensor, ...], *, trains: bool) -> Counting:
    for counts in (Counting(), Counting()):  # the first step may prepare
        with counts, torch.set_grad_enabled(trains):
            output = tree_leaves(model.train(trains)(*batch))[0]
            if trains:
                output.square().mean().backward()
        model.zero_grad()
    return counts


def main() -> None:
    print("| Model | Work | Launches | Those of float | Ratio | Waits |\n|---|---|---|---|---|---|")
    for name, model, draw in _workloads():
        model, batches = model.cuda(), [tuple(t.cuda() for t in draw()) for _ in range(_WARM_UP + _COUNTED)]
        forward, step = (_step(model, batches[0], trains=trains).launches for trains in (False, True))
        rows = [(f"calibration, {e}", *_calibration(model.eval(), batches, e), forward) for e in ("fast", "balanced")]
        trained = _step(fxq.prepare_qat(model, batches[:2], progress=False), batches[0], trains=True)
        for work, launches, waits, in_float in (*rows, ("training step", trained.launches, trained.waits, step)):
            print(f"| {name} | {work} | {launches:.0f} | {in_float} | {launches / in_float:.1f} | {waits:g} |")


if __name__ == "__main__":
    main()
