"""The stages of `fxq.quantize` that follow `trace` and `normalize`. Each changes a Graph in place.

`place` comes first and `calibrate` second. The others refine a calibrated graph, in the order listed, from a bounded
sample of their batches. Unlike `quantize`, they keep their result without checking that it is better.
"""

from fxq.calibration.calibrator import calibrate
from fxq.quant.placement import place
from fxq.refine.bias_correction import correct_biases
from fxq.refine.equalization import equalize
from fxq.refine.error_feedback import round_with_feedback
from fxq.refine.learned_rounding import learn_rounding
from fxq.refine.smoothing import smooth

__all__ = ["place", "calibrate", "equalize", "smooth", "round_with_feedback", "correct_biases", "learn_rounding"]  # noqa: RUF022
