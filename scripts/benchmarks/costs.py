"""Fitting a runtime's costs to the latency of small random networks."""

import itertools
import json
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import nnls
from torch import Tensor, nn

import fxq
from benchmarks.measuring import seconds
from fxq.api.targets import BACKENDS
from fxq.execution.artifacts import Session
from fxq.planning.costs import Work, planned_work

_EXAMPLE, _BATCHES, _ROUNDS = 2, (1, 8), 3
Sample = tuple[Work, Path, Tensor]


class Block(nn.Module):
    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.parts)


def conv(inputs: int, outputs: int, taps: int = 1, groups: int = 1, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups)


def residual(*layers: nn.Module) -> nn.Module:
    return Block(lambda x, inner: x + inner(x), nn.Sequential(*layers))


def excitation(width: int) -> nn.Module:
    gate = nn.Sequential(conv(width, width // 4), nn.ReLU(), conv(width // 4, width), nn.Sigmoid())
    return Block(lambda x, gate: x * gate(x.mean((2, 3), keepdim=True)), gate)


def inverted(c: int, activation: type[nn.Module], taps: int, *, gated: bool) -> nn.Module:
    inner = [conv(4 * c, 4 * c, taps, 4 * c), activation(), *[excitation(4 * c)] * gated]
    return residual(conv(c, 4 * c), activation(), *inner, conv(4 * c, c))


def concatenating(c: int) -> nn.Module:
    def stage(inputs: int, outputs: int, taps: int) -> nn.Module:
        return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), conv(inputs, outputs, taps))

    return Block(lambda x, a, b: b(torch.cat([x, a(x)], 1)), stage(c, 32, 3), stage(c + 32, c, 1))


def feed_forward(c: int) -> list[nn.Module]:
    return [nn.LayerNorm(c), nn.Linear(c, 4 * c), nn.GELU(), nn.Linear(4 * c, c)]


def attention(c: int) -> nn.Module:
    def attend(x: Tensor, merged: nn.Module, out: nn.Module) -> Tensor:
        heads = merged(x).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        return x + out(F.scaled_dot_product_attention(*heads.unbind()).transpose(1, 2).flatten(2))

    return Block(attend, nn.Linear(c, 3 * c), nn.Linear(c, c))


def channels_last(c: int) -> nn.Module:
    inner = nn.Sequential(*feed_forward(c))
    return Block(lambda x, a, b: x + b(a(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2), conv(c, c, 7, c), inner)


OF_IMAGES: list[Callable[[int], nn.Module]] = [
    lambda c: nn.Sequential(conv(c, c, 3), nn.ReLU()),
    lambda c: residual(conv(c, c, 3), nn.ReLU(), conv(c, c, 3)),
    lambda c: nn.Sequential(conv(c, 4 * c), nn.ReLU(), conv(4 * c, c)),
    lambda c: nn.Sequential(conv(c, c, 3, c), nn.ReLU(), conv(c, c, 5, c), nn.ReLU()),
    lambda c: nn.Sequential(conv(c, c, 3, max(2, c // 16)), nn.ReLU(), conv(c, c)),
    lambda c: inverted(c, nn.ReLU6, 3, gated=False),
    lambda c: inverted(c, nn.SiLU, 5, gated=True),
    lambda c: inverted(c, nn.SiLU, 3, gated=False),
    lambda c: inverted(c, nn.Hardswish, 5, gated=True),
    lambda c: nn.Sequential(conv(c, c), nn.GroupNorm(8, c), nn.GELU()),
    lambda c: nn.Sequential(conv(c, c), nn.MaxPool2d(3, 1, 1), conv(c, c), nn.AvgPool2d(3, 1, 1)),
    concatenating,
    channels_last,
]
# Mostly of one cheap operator each, whose rate the blocks above would not tell from the others'.
OF_VALUES: list[Callable[[int], nn.Module]] = [
    lambda c: Block(lambda x: x * x.sigmoid() * x * x),
    lambda c: Block(lambda x: x.sigmoid().sigmoid().sigmoid()),
    lambda c: nn.Sequential(nn.ReLU(), nn.BatchNorm2d(c), nn.ReLU(), nn.BatchNorm2d(c)),
    lambda c: nn.Sequential(conv(c, c, 3, c), nn.Hardswish()),
    lambda c: nn.Sequential(conv(c, c, 5, c), nn.ReLU(), excitation(c)),
    lambda c: nn.Sequential(conv(c, c, 3, c), nn.GELU()),
    lambda c: nn.Sequential(conv(c, c, 3, c // 8), nn.ReLU()),
    lambda c: nn.Sequential(conv(c, 6 * c), nn.ReLU6(), conv(6 * c, 6 * c, 3, 6 * c, 2), conv(6 * c, c)),
    lambda c: Block(lambda x: F.softplus(F.interpolate(x[..., ::2, ::2], scale_factor=2))),  # few runtimes tune these
]
OF_SEQUENCES: list[Callable[[int], nn.Module]] = [
    lambda c: residual(*feed_forward(c)),
    lambda c: nn.Sequential(nn.Linear(c, c), nn.ReLU()),
    attention,
]


def networks(chance: random.Random, few: bool = False) -> Iterator[tuple[nn.Module, tuple[int, ...]]]:
    """With the shape of a sample. As in real networks, images have fewer pixels where they have more channels."""
    turns = itertools.count()

    def taken(*shapes: Any) -> Sequence[Any]:
        return [shapes[next(turns) % len(shapes)]] if few else shapes

    for block in OF_IMAGES:
        for side, widths in taken((56, (16, 24, 64)), (28, (24, 40, 128)), (14, (48, 96, 192)), (7, (96, 192, 384))):
            c = chance.choice(widths)
            yield nn.Sequential(conv(c, c), block(c), block(c), conv(c, 16)), (c, side, side)
    for taps, width in ((taps, width) for taps in (3, 5, 7) for width in taken(16, 32, 64)):
        pool = nn.MaxPool2d(3, 2, 1) if taps > 3 else nn.Identity()
        yield nn.Sequential(conv(3, width, taps, stride=2), nn.ReLU(), pool, conv(width, 16, stride=4)), (3, 224, 224)
    for block in OF_SEQUENCES:
        for c, length in taken((96, 256), (256, 8), (384, 128), (768, 32), (1024, 1)):
            yield nn.Sequential(block(c), block(c)), (length, c)
    for block in OF_VALUES:
        for side, c in taken((112, 16), (28, 96), (14, 240)):
            yield nn.Sequential(conv(c, c), block(c), block(c), conv(c, 16)), (c, side, side)


def exported(target: str, folder: Path, few: bool) -> Iterator[Sample]:
    """Each network in float, on integers, and with some layers off the integers."""
    chance, suffix = random.Random(0), BACKENDS[target]._suffix or ".onnx"
    batches, options = ([1], {"sizes": {"batch": 1}}) if few else (_BATCHES, {})
    for index, (model, shape) in enumerate(networks(chance, few)):
        example = torch.randn(_EXAMPLE, *shape)
        fxq.normalize(traced := fxq.trace(model.eval(), example))
        layers = [path for path, module in model.named_modules() if isinstance(module, nn.Conv2d | nn.Linear)]
        cut = chance.randrange(1, len(layers))
        mixed = dict.fromkeys(chance.choice([layers[:cut], layers[cut:]]), "w8")
        for name, overrides in {"float": None, "integer": {}, "mixed": mixed}.items():
            graph = traced.copy()
            if overrides is not None:
                fxq.stages.place(graph, target=target, overrides=overrides)
                fxq.stages.calibrate(graph, [example])
                if shape[0] == 3:  # as by default. Without GPTQ, a filter on pixels takes a slower kernel
                    fxq.stages.round_with_feedback(graph, [example])
            path = folder / f"{index}-{name}{suffix}"
            fxq.QuantizedModel(graph, target=target).export(path, check=False, **options)
            yield from ((planned_work(graph, n / _EXAMPLE), path, torch.randn(n, *shape)) for n in batches)


def opened(target: str, path: Path) -> Session:
    """In float32, also where the runtime would take bfloat16 on this CPU, since most CPUs lack that."""
    session = BACKENDS[target].open(path)
    return session.precise(path) if session.precise else session


def timed(target: str, samples: list[Sample]) -> list[float]:
    """Nanoseconds. Rounds lie far apart, so that a busy moment spoils only one."""

    def once(path: Path, batch: Tensor) -> float:
        run = opened(target, path)
        return 1e9 * statistics.median([seconds(lambda: run([batch])) for _ in range(5)][1:])

    rounds = [[once(path, batch) for _, path, batch in samples] for _ in range(_ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def fitted(works: list[Work], times: list[float]) -> dict[str, float]:
    """The rates with the least relative error. A last term takes the time of calling the runtime at all."""
    terms = sorted({term for work in works for term in work})
    amounts = np.array([[*(work[term] for term in terms), 1.0] for work in works]) / np.array(times)[:, None]
    rates = nnls(amounts / (norms := np.linalg.norm(amounts, axis=0)), np.ones(len(times)), maxiter=10**5)[0] / norms
    errors = np.abs(amounts @ rates - 1)
    print(f"{len(times)} timings; error: median {np.median(errors):.0%}, nine in ten {np.quantile(errors, 0.9):.0%}")
    return {term: float(f"{rate:.3g}") for term, rate in zip(terms, rates, strict=False)}


def costs(target: str, cpu: str, few: bool) -> None:
    """Fit a runtime's costs.json to this machine's timings."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        samples = list(exported(target, Path(folder), few))
        rates = fitted([work for work, *_ in samples], timed(target, samples))
    measured = {"runtime": f"{target} {version(target)}", "cpu": cpu, "threads": torch.get_num_threads()}
    path = Path(fxq.__file__).parent / "backends" / target / "costs.json"
    path.write_text(json.dumps(measured | {"nanoseconds": rates}, indent=1) + "\n", encoding="utf-8")
