"""Each tool's file in the runtime, beside the float model's."""

import importlib.util
import json
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from torch import Tensor

from benchmarks.measuring import cost, in_new_process, over_first, sqnr
from benchmarks.tools import PEERS, tool_named
from benchmarks.workloads import WORKLOADS, Workload
from fxq.analysis.timing import megabytes
from fxq.api.targets import BACKENDS
from fxq.errors import first_line

_COLUMNS = {
    "workload": "s",
    "tool": "s",
    "float score": ".2f",
    "score": ".2f",
    "figure": ".1f",
    "dB": ".1f",
    "size": ".2f",
    "latency": ".2f",
    "latency at 1": ".2f",
    "seconds": ".0f",
    "added MB": ".0f",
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


def _produce(data: Path, name: str, tool: str, path: Path) -> tuple[float | None, float, float]:
    """The figure that the tool reports, if any, and what it costs."""
    work, run, results = WORKLOADS[name](data), tool_named(tool), []
    work.evaluation.clear()
    for weight in work.model.parameters():  # reads those that are only mapped
        weight.sum()
    with redirect_stdout(sys.stderr):  # NNCF's progress bars would cut through the table
        spent = cost(lambda: results.append(run(work, path)))
    return getattr(results[0], "sqnr", None), *spent


def _as_it_counts(work: Workload, outputs: list[Tensor]) -> list[Tensor]:
    """Logits without each row's mean, which softmax ignores."""
    return outputs if "Spearman" in work.metric else [rows - rows.mean(-1, keepdim=True) for rows in outputs]


def _rows(data: Path, name: str, tools: list[str], runtime: str, folder: Path):
    work = WORKLOADS[name](data)
    tool_named("float")(work, folder / "float.onnx")
    plain = BACKENDS[runtime].open(folder / "float.onnx")
    reference = [plain(batch)[0] for batch in work.evaluation]
    made = []
    for index, tool in enumerate(tools):
        try:
            found = in_new_process(_produce, data, name, tool, path := folder / f"{index}.onnx")
            made.append((tool, path, BACKENDS[runtime].open(path), *found))
        except Exception as error:  # a peer's errors share no base class
            print(f"| {name} | {tool} | fails: {first_line(error)} |", flush=True)
    # All files take turns in one loop: a machine's speed drifts while the next tool works.
    batches = work.evaluation[0], [tensor[:1] for tensor in work.evaluation[0]]
    runs = [plain, *(run for _, _, run, *_ in made)]
    ratios = [over_first(*(partial(run, batch) for run in runs)) for batch in batches]
    for (tool, path, run, figure, *spent), *latencies in zip(made, *ratios, strict=True):
        actual = [run(batch)[0] for batch in work.evaluation]
        fresh = sqnr(_as_it_counts(work, reference), _as_it_counts(work, actual))
        size = megabytes(path) / megabytes(folder / "float.onnx")
        values = name, tool, work.score(reference), work.score(actual), figure, fresh, size, *latencies, *spent
        yield dict(zip(_COLUMNS, values, strict=True))
