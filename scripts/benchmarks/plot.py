"""The README's picture."""

import json
from pathlib import Path

_STYLES = {
    "fxq": ("fxq", "#1d4ed8", "o"),
    "onnxruntime": ("ONNX Runtime's quantizer, tuned", "#d97706", "s"),
    "nncf": ("NNCF", "#15803d", "^"),
    "torchao": ("torchao PT2E", "#6b7280", "D"),
}
_PANELS = {"dB": "output SQNR, dB (higher is better)", "latency": "latency over float (lower is better)"}


def plot(record: Path, picture: Path) -> None:
    """draw each workload's accuracy and latency"""
    import matplotlib.pyplot as plt

    rows = [row for row in map(json.loads, record.read_text("utf-8").splitlines()) if row["tool"] in _STYLES]
    figure, panels = plt.subplots(1, len(_PANELS), figsize=(9, 3.6), sharey=True, layout="constrained")
    marks = {}
    for panel, (column, title) in zip(panels, _PANELS.items(), strict=True):
        for row in rows:
            label, colour, marker = _STYLES[row["tool"]]
            marks[label] = panel.scatter(row[column], row["workload"], c=colour, marker=marker, zorder=2)
        panel.grid(axis="y", color="#e5e7eb")
        panel.set(xlabel=title)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[1].axvline(1, color="#9ca3af", linestyle=":")
    panels[1].set_xlim(left=0)
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=len(marks), frameon=False)
    figure.savefig(picture, dpi=130)
