"""The pipeline, top to bottom."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from fxq._progress import showing_progress, track
from fxq.analysis.layer_errors import layer_sqnrs
from fxq.calibration.calibrator import Calibrator
from fxq.calibration.feeds import Feed
from fxq.calibration.ranges import METHODS
from fxq.calibration.sample import Reservoir, leading
from fxq.capture.axes import Axes, DynamicShapes
from fxq.capture.batches import Select, each_batch, no_batches
from fxq.capture.precision import compute_in_float32
from fxq.capture.tracing import Model, binder_for, capture
from fxq.errors import AccuracyWarning, FxqError, check_choice, first_line
from fxq.ir.graph import Graph
from fxq.ir.signature import ShapeMismatchError
from fxq.model import QuantizedModel
from fxq.quant.overrides import Overrides, parse_overrides
from fxq.quant.placement import place
from fxq.refine.efforts import EFFORTS, refine
from fxq.rewrite.engine import normalize
from fxq.targets.runtimes import target_from
from fxq.targets.schemes import Scheme, scheme_from

_LOWEST_GOOD_SQNR = 15.0


def quantize(
    model: Model,
    batches: Iterable[Any],
    *,
    target: str = "onnxruntime",
    scheme: str | Scheme = "w8a8",
    effort: str = "balanced",
    ranges: str | None = None,
    overrides: Overrides | None = None,
    inputs: Select | None = None,
    dynamic_shapes: DynamicShapes = None,
    steps: int | None = None,
    device: str | torch.device | None = None,
    progress: bool | None = None,
    **unknown: Any,
) -> QuantizedModel:
    """Quantize `model`, which is left untouched.

    Args:
        model: an `nn.Module`, a `torch.fx.GraphModule`, an `ExportedProgram` or a `Graph`.
        batches: typical inputs, about 100 samples, read once. A batch is a tensor, an array, a tuple or list of
            arguments, or a mapping of keyword arguments. Labels are dropped.
        target: the runtime.
        scheme: `w<bits>a<bits>`, `w<bits>` for weights only, `w8a8-dynamic`, or a `Scheme`.
        effort: "fast" only calibrates; "balanced" adds closed-form refinement; "best" adds learned rounding.
        ranges: "minmax", "percentile", "mse" or "kl". By default, what the effort calls for.
        overrides: a scheme or "float" for modules, by path pattern or type. Of several that match, the last holds.
        inputs: a function from a batch to the model's arguments.
        dynamic_shapes: for each input that it names, the axes that take any size.
        steps: how long "best" learns each block.
        device: where to work, and where the result lives. By default, where the model is.
        progress: whether to draw progress bars. By default, in terminals and notebooks.
    """
    _check_options(unknown, target, scheme, effort, ranges, overrides, steps)
    where = _usable_device(device)
    bind = binder_for(model.graph if isinstance(model, QuantizedModel) else model, inputs)

    def build(arguments: Mapping[str, Any], varying: Axes) -> Graph:
        graph = capture(model.graph if isinstance(model, QuantizedModel) else model, arguments, dynamic_shapes, varying)
        graph.to(where or graph.device)
        compute_in_float32(graph)
        normalize(graph)
        place(graph, target=target, scheme=scheme, overrides=overrides)
        return graph

    try:
        with showing_progress(progress), torch.inference_mode(False), torch.no_grad():
            graph, sample = _calibrate(build, map(bind, track(each_batch(batches), "Calibrating")), ranges or "minmax")
            graph._notes += bind.notes
            graph, sqnr = refine(graph, sample, effort, ranges, steps)
            if sqnr < _LOWEST_GOOD_SQNR:
                _warn(graph, sample, sqnr, effort)
    except torch.OutOfMemoryError as error:
        raise FxqError("The device ran out of memory. Use smaller batches, effort='fast', or device='cpu'.") from error
    quantized = QuantizedModel(graph, target=target)
    quantized.sqnr = sqnr
    return quantized


def _calibrate(
    build: Callable[[Mapping[str, Any], Axes], Graph], calls: Iterator[Mapping[str, Any]], ranges: str
) -> tuple[Graph, list[Feed]]:
    """The one pass. When a batch shows that another axis varies, the model is captured again with that axis free."""
    if (first := next(calls, None)) is None:
        raise no_batches()
    varying: Axes = {}
    graph = build(first, varying)
    calibrator, reservoir = Calibrator(graph, ranges), Reservoir()
    for index, arguments in enumerate(itertools.chain([first], calls)):
        try:
            try:
                feed = Feed.bound(graph, arguments)
            except ShapeMismatchError as mismatch:
                for name, axes in mismatch.differing.items():
                    varying.setdefault(name, {}).update(dict.fromkeys(axes, ""))
                if not calibrator.move_to(graph := build(first, varying)):
                    raise
                feed = Feed.bound(graph, arguments)
            calibrator.observe(feed)
        except FxqError as error:
            raise FxqError(f"Batch {index} (counting from 0): {error}") from error
        reservoir.add(graph, feed)
    calibrator.finish()
    return graph, reservoir.feeds()


def _warn(graph: Graph, sample: list[Feed], sqnr: float, effort: str) -> None:
    worst = layer_sqnrs(graph, leading(sample, 8))[:3]
    overrides = {name: "float" for name, _ in worst}
    more_effort = {"fast": "effort='balanced', ", "balanced": "effort='best', "}.get(effort, "")
    message = (
        f"The quantized model is far from the float one: {sqnr:.1f} dB on calibration samples. The worst layers are "
        f"{', '.join(f'{name} ({own:.1f} dB)' for name, own in worst)}. Check the task's own score, and try "
        f"{more_effort}more bits, more typical batches, or overrides={overrides}."
    )
    warnings.warn(message, AccuracyWarning, stacklevel=3)


def _check_options(
    unknown: Mapping[str, Any],
    target: str,
    scheme: str | Scheme,
    effort: str,
    ranges: str | None,
    overrides: Overrides | None,
    steps: int | None,
) -> None:
    """Refuse before any work is done, and before a one-shot generator is touched."""
    options = [p.name for p in inspect.signature(quantize).parameters.values() if p.kind == p.KEYWORD_ONLY]
    for name in unknown:
        check_choice("option", name, options)
    target_from(target)
    scheme_from(scheme)
    parse_overrides(overrides)
    check_choice("effort", effort, EFFORTS)
    check_choice("range method", "minmax" if ranges is None else ranges, METHODS)
    if steps is not None and (effort != "best" or type(steps) is not int or steps < 1):
        raise FxqError(f"steps={steps!r} must be a positive integer, and goes with effort='best'.")


def _usable_device(device: str | torch.device | None) -> torch.device | None:
    try:
        return None if device is None else torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise FxqError(
            f"Cannot use device {device!r}: {first_line(error)}. Valid: 'cpu', or 'cuda' with a GPU."
        ) from error
