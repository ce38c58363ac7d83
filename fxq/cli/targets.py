"""`fxq targets`."""

import argparse

from fxq.targets import TARGETS


def run_targets(_: argparse.Namespace) -> None:
    rows = [("Target", "Schemes", "File", "Status")]
    rows += [
        (name, ", ".join(target.schemes or ["any"]), target.file_format, target._runtime.status)
        for name, target in TARGETS.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))  # type: ignore[arg-type]
    for row in rows:
        print(f"| {' | '.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))} |")
