"""Each tool's file in the runtime, beside the float model's."""

import importlib.util
import json
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import fxq
from benchmarks.measuring import cost, in_new_process, over_first, sqnr
from benchmarks.tools import PEERS, tool_named
from benchmarks.workloads import WORKLOADS, Batch
from fxq.analysis.timing import megabytes
from fxq.api.targets import BACKENDS
from fxq.errors import first_line

_COLUMNS = {
    "workload": "s",
    "tool": "s",
    "dB": ".1f",
    "simulated dB": ".1f",
    "float score": ".2f",
    "score": ".2f",
    "MB": ".1f",
    "latency": ".2f",
    "latency at 1": ".2f",
    "seconds": ".1f",
    "peak MB": ".0f",
    "integer kernels": "d",
    "float products": "d",
}


def compare(data: Path, names: list[str], tools: list[str] | None, runtime: str, record: Path | None) -> None:
    """accuracy, size, latency and the cost of quantizing, for each workload and tool"""
    tools = tools or ["fxq:effort=fast", "fxq", *filter(importlib.util.find_spec, PEERS)]
    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            for row in _rows(data, name, tools, runtime, Path(folder)):
                cells = ("" if row[key] is None else format(row[key], spec) for key, spec in _COLUMNS.items())
                print(f"| {' | '.join(cells)} |", flush=True)
                if record:
                    with record.open("a", encoding="utf-8") as file:
                        print(json.dumps(row), file=file)


def _produce(data: Path, name: str, tool: str, path: Path) -> tuple[float, float]:
    """What the tool costs. fxq's model is saved beside its file, once the clock has stopped."""
    work, run, results = WORKLOADS[name](data), tool_named(tool), []
    work.evaluation.clear()
    with redirect_stdout(sys.stderr):  # NNCF's progress bars would cut through the table
        spent = cost(lambda: results.append(run(work, path)))
    if isinstance(results[0], fxq.QuantizedModel):
        results[0].save(path.with_suffix(".fxq"))
    return spent


@torch.no_grad()
def _simulated_sqnr(saved: Path, batches: list[Batch], reference: list[Tensor]) -> float | None:
    if not saved.exists():
        return None
    model = fxq.load(saved)
    return sqnr(reference, [model(*batch) for batch in batches])


def _rows(data: Path, name: str, tools: list[str], runtime: str, folder: Path):
    work = WORKLOADS[name](data)
    tool_named("float")(work, folder / "float.onnx")
    plain = BACKENDS[runtime].open(folder / "float.onnx")
    reference = [plain(batch)[0] for batch in work.evaluation]
    made = []
    for index, tool in enumerate(tools):
        try:
            seconds, peak = in_new_process(_produce, data, name, tool, path := folder / f"{index}.onnx")
            made.append((tool, path, BACKENDS[runtime].open(path), seconds, peak))
        except Exception as error:  # a peer's errors share no base class
            print(f"| {name} | {tool} | fails: {first_line(error)} |", flush=True)
    # All files take turns in one loop: a machine's speed drifts while the next tool works.
    batches = work.evaluation[0], [tensor[:1] for tensor in work.evaluation[0]]
    runs = [plain, *(run for _, _, run, *_ in made)]
    ratios = [over_first(*(partial(run, batch) for run in runs)) for batch in batches]
    for (tool, path, run, seconds, peak), *latencies in zip(made, *ratios, strict=True):
        simulated = _simulated_sqnr(path.with_suffix(".fxq"), work.evaluation, reference)
        actual = [run(batch)[0] for batch in work.evaluation]
        accuracy = sqnr(reference, actual), simulated, work.score(reference), work.score(actual)
        kernels = (counts.total() for counts in run.kernels())
        values = name, tool, *accuracy, megabytes(path), *latencies, seconds, peak, *kernels
        yield dict(zip(_COLUMNS, values, strict=True))
