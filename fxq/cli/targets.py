"""`fxq targets`."""

import argparse

from fxq.targets import TARGETS
from fxq.targets.runtime import Runtime


def run_targets(_: argparse.Namespace) -> None:
    rows = [("Target", "Schemes", "File", "Status")]
    rows += [
        (name, ", ".join(target.schemes or ["any"]), target.file_format, _status(target._runtime))
        for name, target in TARGETS.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))  # type: ignore[arg-type]
    for row in rows:
        print(f"| {' | '.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))} |")


def _status(runtime: Runtime) -> str:
    return f"run on {runtime.title}" if runtime.runs_here else "checked against its specification only"
