"""What `analyze` found for one layer."""

from dataclasses import dataclass

from fxq.execution.meter import Error


@dataclass(frozen=True)
class Histogram:
    """A tensor's float values, in equal bins from `low` to `high`.

    Attributes:
        range: the ends of its grid; of the widest, where it has several.
        clipped: the share of values beyond their grid.
    """

    low: float
    high: float
    counts: list[int]
    range: tuple[float, float]
    clipped: float
    format: str


@dataclass(frozen=True)
class LayerReport:
    """One quantized layer.

    Attributes:
        name: the path of the user's module.
        position: its place in the order in which layers run.
        alone: the error at the model's output when only this layer is quantized.
        accumulated: the error at this layer's output when all are.
        blame: "weights" or "activations", whichever causes more of `alone`.
        input: None where it stays float.
        drop: by how much the user's metric falls when only this layer is quantized, if there is one.
    """

    name: str
    kind: str
    position: int
    alone: Error
    accumulated: Error
    blame: str
    weight: Histogram
    input: Histogram | None
    drop: float | None = None

    @property
    def clipped(self) -> float:
        """The share of its input's values that are clipped."""
        return self.input.clipped if self.input else 0.0
