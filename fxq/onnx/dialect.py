"""What a runtime needs of an ONNX file beyond the standard, and how to run one there."""

from collections.abc import Set
from pathlib import Path
from typing import Any

from fxq.errors import FxqError, first_line
from fxq.ir.views import Operation, Variable
from fxq.numerics.formats import Format
from fxq.onnx.sessions import PlainSession, Session


class Dialect:
    """One that follows ONNX to the letter, and is not at hand. A subclass overrides what differs."""

    title = "ONNX Runtime, standing in without optimizations"
    runs_here = False  # at the speed that it will have
    exact_db = 80.0  # beyond this, its own arithmetic decides
    is_strongly_typed = False  # whether what is not quantized runs in the file's type, which should then be float16
    packs_weights = False  # whether its integer kernels read 4-bit weights as such
    folds_casts = False  # whether it computes Cast and Mul of stored tensors at load, but DequantizeLinear at each call
    ties_grids_to_names = False  # whether equal codes of two tensors would take one scale, if they were stored once
    barrier: str | None = None  # an identity that it does not see through, and so fuses nothing across

    @property
    def status(self) -> str:
        return f"run on {self.title}" if self.runs_here else "checked against its specification only"

    def stored_format(self, format: Format) -> Format:
        """How an activation's codes are written."""
        return format

    def guarded_inputs(self, op: Operation) -> list[Variable]:
        """Those of a float operation that need a barrier if they are quantized."""
        return []

    def grid_before(self, op: Operation) -> Variable | None:
        """A later value whose quantizer is to be written before `op` as well."""
        return None

    def takes_float_bias(self, shape: Any) -> bool:
        """Whether a matrix product whose input has this ONNX shape is better off without an integer bias."""
        return False

    def steer_clear(self, graph: Any) -> None:
        """Change an ONNX graph with quantizers where the runtime would run it wrongly or slowly."""

    def compensate(self, graph: Any) -> bool:
        """Make up for its own arithmetic in a checked ONNX graph, which is then a little off by ONNX's rules.

        Returns whether anything changed.
        """
        return False

    def at_hand(self) -> "Dialect":
        """Itself, or what stands in where it is not installed."""
        return self

    def in_full_precision(self) -> "Dialect":
        """Itself or, if its defaults give up accuracy for speed, itself with settings that do not."""
        return self

    def open(self, path: Path) -> Session:
        try:
            return self._session(path)
        except FxqError:
            raise
        except Exception as error:  # a runtime's errors share no base class
            raise FxqError(f"The runtime cannot open {path}: {first_line(error)}. Export it again.") from error

    def checking_session(self, path: Path) -> Session:
        """The one that `export` checks a file in. It needs nothing but ONNX Runtime."""
        return PlainSession(path)

    def may_lack(self, error: Exception, domains: Set[str]) -> bool:
        """Whether that session's failure to load a file with these domains says nothing of this runtime."""
        return "NOT_IMPLEMENTED" in str(error) or not domains <= {"", "com.microsoft"}

    def _session(self, path: Path) -> Session:
        return PlainSession(path)
