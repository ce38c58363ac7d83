"""`fxq targets`."""

import argparse

from fxq.api.targets import BACKENDS


def run_targets(_: argparse.Namespace) -> None:
    rows = [("Target", "Schemes", "File", "Status")]
    rows += [
        (name, ", ".join(backend._scheme_names() or ["any"]), backend._file_format, backend._status)
        for name, backend in BACKENDS.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))  # type: ignore[arg-type]
    for row in rows:
        print(f"| {' | '.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))} |")
