"""What `analyze` found."""

import dataclasses
import html
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxq._support.files import PathLike, replacing
from fxq.analysis.advice import Point
from fxq.analysis.findings import LayerReport
from fxq.analysis.page import render
from fxq.errors import FxqError
from fxq.execution.figures import OutputError, worst_of
from fxq.execution.meter import Error

_MOST_ROWS = 20
_AMPLE_SQNR = 25.0


@dataclass(frozen=True, repr=False)
class Report:
    """The errors of a quantized model. It prints as a table, and shows as a page in a notebook.

    Attributes:
        error: at the model's output. It is the plain one, over all values.
        layers: worst first.
        stayed_float: for each reason, the layers and tensors that stayed float for it.
        fused: what was folded into which layer.
        overrides: for `quantize`, to take the worst layers out; empty unless that was measured to help.
        advice: those overrides in a sentence, with their gain and cost.
        curve: the model's own error, latency and size, and then those that more and more precision would give.
        output_errors: for each output and each group of its channels. The verdict goes by the worst.
    """

    model: str
    target: str
    error: Error
    layers: list[LayerReport]
    stayed_float: dict[str, list[str]]
    fused: list[str]
    overrides: dict[str, str]
    output_errors: Sequence[OutputError] = ()
    advice: str = ""
    curve: Sequence[Point] = ()

    @property
    def verdict(self) -> str:
        worst = worst_of(self.output_errors or [OutputError("output", self.error.sqnr)])
        if worst.is_far:
            return f"Far from the float model ({worst}). Raise the worst layers, with overrides or min_sqnr."
        if worst.worst_db >= _AMPLE_SQNR:
            return f"Close to the float model ({worst}). Check the file with fxq.verify, then deploy it."
        return f"Noticeably off the float model ({worst}). Check the task's own score before you deploy it."

    def to_json(self) -> str:
        return strict_json(dataclasses.asdict(self) | {"verdict": self.verdict})

    def save(self, path: PathLike) -> None:
        """Write JSON or one self-contained HTML page, as the name's ending says."""
        if (suffix := Path(path).suffix.lower()) not in (".json", ".html", ".htm"):
            raise FxqError(f"Cannot tell the format of {path}. End its name in .html or .json.")
        with replacing(path) as scratch:
            scratch.write_text(self.to_json() if suffix == ".json" else self._page(), encoding="utf-8")

    def __repr__(self) -> str:
        shown = self.layers[:_MOST_ROWS]
        width = max((len(layer.name) for layer in shown), default=0) + 2
        lines = [self.verdict, f"{'layer':{width}}{'alone dB':>9}{'so far dB':>11}{'cosine':>10}{'clipped':>9}  blame"]
        lines += [
            f"{layer.name:{width}}{layer.alone.sqnr:9.1f}{layer.accumulated.sqnr:11.1f}"
            f"{layer.accumulated.cosine:10.5f}{layer.clipped:9.3%}  {layer.blame}"
            + ("" if layer.drop is None else f", metric {-layer.drop:+.4g}")
            for layer in shown
        ]
        lines += [f"... and {len(self.layers) - len(shown)} more"] * (len(self.layers) > len(shown))
        return "\n".join(lines + [f"For more accuracy: {self.advice}"] * bool(self.advice))

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" style="width:100%;height:720px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self._page())}"></iframe>'

    def _page(self) -> str:
        title = f"{self.model} for {self.target}"
        return render(title, self.verdict, self.layers, self.curve, self.advice, self.stayed_float, self.fused)


def strict_json(data: Any) -> str:
    """JSON has no infinity, so that becomes null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(data), indent=1)
