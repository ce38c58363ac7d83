"""The README's picture."""

import json
from pathlib import Path

_STYLES = {
    "fxq": ("fxq", "#1d4ed8", "o"),
    "fxq:effort=fast": ('fxq, effort="fast"', "#93b4f5", "o"),
    "onnxruntime": ("ONNX Runtime's quantizer, tuned", "#d97706", "s"),
    "nncf": ("NNCF", "#15803d", "^"),
    "torchao": ("torchao PT2E", "#6b7280", "D"),
}


def plot(record: Path, picture: Path) -> None:
    """draw accuracy against latency"""
    import matplotlib.pyplot as plt

    rows = [row for row in map(json.loads, record.read_text("utf-8").splitlines()) if row["tool"] in _STYLES]
    names = list(dict.fromkeys(row["workload"] for row in rows))
    figure, axes = plt.subplots(
        1, len(names), figsize=(max(9, 2.1 * len(names)), 3), squeeze=False, layout="constrained"
    )
    panels, marks = dict(zip(names, axes[0], strict=True)), {}
    for row in rows:
        label, colour, marker = _STYLES[row["tool"]]
        marks[label] = panels[row["workload"]].scatter(row["latency"], row["dB"], c=colour, marker=marker)
    for name, panel in panels.items():
        panel.axvline(1, color="#9ca3af", linestyle=":")
        panel.margins(0.12)
        panel.set(title=name, xlim=(0, None), xlabel="latency over float")
        panel.spines[["top", "right"]].set_visible(False)
    axes[0, 0].set_ylabel("output SQNR, dB")
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=len(marks), frameon=False)
    figure.savefig(picture, dpi=130)
