"""What `verify` found, and how that is put."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from fxq.analysis.report import strict_json
from fxq.errors import some
from fxq.execution.figures import OutputError, worst_of


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found. It is true unless the file is wrong, is slower than float, or leaves an NPU.

    Attributes:
        runtime: where the file ran.
        sqnr: of the runtime's output against the float model's, in dB.
        simulated_sqnr: what the simulation predicts for that.
        agreement: the SQNR of the runtime's output against the simulation's.
        first_divergence: the first tensor at which the file and the simulation part, if they do.
        integer_kernels: how many operators of each type ran on integers, where the runtime tells.
        float_kernels: the same for convolutions and matrix products that ran in float.
        latency_ms: for one batch, or None where the target's own runtime was not at hand, or is a simulator.
        float_latency_ms: the same for the float model, if the target can run that.
        output_errors: the file's against float, for each output and each group of its channels.
        float_regions: what the plan leaves in float, and which of that costs a round trip from integers.
        tokens_per_second: for a folder that generates, after the prompt.
        fallbacks: the nodes that an NPU would leave to the CPU, or the operators that run outside a delegate.
        right_in: for a file that only the runtime's default settings make wrong, the settings that cure it.
    """

    runtime: str
    sqnr: float
    simulated_sqnr: float
    agreement: float
    first_divergence: str | None
    integer_kernels: dict[str, int]
    float_kernels: dict[str, int]
    latency_ms: float | None
    float_latency_ms: float | None
    megabytes: float
    float_megabytes: float
    output_errors: Sequence[OutputError] = ()
    float_regions: Sequence[str] = ()
    tokens_per_second: float | None = None
    fallbacks: Sequence[str] = ()
    right_in: str | None = None

    @property
    def is_wrong(self) -> bool:
        return self.first_divergence is not None

    @property
    def is_slower(self) -> bool:
        return self.latency_ms is not None and self.latency_ms > (self.float_latency_ms or math.inf)

    @property
    def _leaves_npu(self) -> bool:
        """Where there is a latency, that tells what the fallbacks cost."""
        return bool(self.fallbacks) and self.latency_ms is None

    @property
    def verdict(self) -> str:
        worst = worst_of(self.output_errors) if self.output_errors else None
        is_far = worst and worst.is_far and not self.is_wrong
        return self._verdict_on_file() + (f" But it is far from the float model ({worst})." if is_far else "")

    def _verdict_on_file(self) -> str:
        if self.right_in:
            return (
                f"By default {self.runtime} computes {self.first_divergence!r} wrongly on this CPU. The file is right "
                f"in {self.right_in}."
            )
        if self.is_wrong:
            return f"The file is wrong: it parts from the simulation at {self.first_divergence!r}."
        if self.tokens_per_second:
            rate = f"{self.tokens_per_second:.0f} tokens a second"
            return f"The folder computes what was simulated, at {rate} ({self.output_errors[0]})."
        if self._leaves_npu:
            return f"The file computes what was simulated, but would leave the NPU for {some(self.fallbacks)}."
        if self.latency_ms is None and self.integer_kernels:
            return "The file computes what was simulated, all of it on the NPU. A simulator tells nothing of speed."
        if self.latency_ms is None:
            return (
                f"The file computes what was simulated, in {self.runtime}. It has not run on the target's own runtime."
            )
        if self.float_latency_ms is None:
            return "The file computes what was simulated. There is no float file to time beside it."
        if self.is_slower:
            return "The file computes what was simulated, but is slower than float."
        speed = self.float_latency_ms / self.latency_ms
        return f"The file computes what was simulated, {speed:.1f} times as fast as float."

    def to_json(self) -> str:
        derived = {"is_wrong": self.is_wrong, "is_slower": self.is_slower, "verdict": self.verdict}
        return strict_json(dataclasses.asdict(self) | derived)

    def __bool__(self) -> bool:
        return not (self.is_wrong or self.is_slower or self._leaves_npu)

    def __repr__(self) -> str:
        def counted(kernels: dict[str, int]) -> str:
            return ", ".join(f"{count} {type}" for type, count in kernels.items()) or "none"

        lines = [
            self.verdict,
            f"Runtime: {self.runtime}",
            f"Against float: {self.sqnr:.1f} dB (simulated {self.simulated_sqnr:.1f}); "
            f"against the simulation: {self.agreement:.1f} dB",
            f"Size: {self.megabytes:.2f} MB, float {self.float_megabytes:.2f} MB",
        ]
        if self.latency_ms is not None:
            in_float = "" if self.float_latency_ms is None else f", float {self.float_latency_ms:.2f} ms"
            lines.append(f"Latency: {self.latency_ms:.2f} ms{in_float}")
        if self.latency_ms is not None and (self.integer_kernels or self.float_kernels):
            lines.append(
                f"On integers: {counted(self.integer_kernels)}; products in float: {counted(self.float_kernels)}"
            )
        elif self.integer_kernels:
            lines.append(f"On the NPU: {counted(self.integer_kernels)}")
        if self.fallbacks and not self._leaves_npu:
            lines.append(f"Outside the delegate: {', '.join(self.fallbacks)}")
        return "\n".join([*lines, *self.float_regions])
