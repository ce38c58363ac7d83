"""The pipeline, top to bottom."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import torch

from fxq._progress import showing_progress, track
from fxq.analysis.verdict import warn_if_inaccurate
from fxq.calibration.first_pass import calibrate_while_capturing
from fxq.calibration.ranges import METHODS
from fxq.capture.axes import Axes, DynamicShapes
from fxq.capture.batches import Binder, Select, each_batch
from fxq.capture.parts import check_parts, record_calls, shapes_of_part, with_parts_replaced
from fxq.capture.precision import compute_in_float32
from fxq.capture.tracing import Model, binder_for, capture, device_of, module_types
from fxq.errors import FxqError, check_choice, first_line
from fxq.ir.graph import Graph
from fxq.model import PartlyQuantizedModel, QuantizedModel
from fxq.quant.overrides import Overrides, overrides_by_part, parse_overrides
from fxq.quant.placement import place
from fxq.refine.efforts import EFFORTS, refine
from fxq.rewrite.engine import normalize
from fxq.targets.runtimes import target_from
from fxq.targets.schemes import Scheme, scheme_from


@dataclasses.dataclass(frozen=True)
class _Recipe:
    target: str
    scheme: str | Scheme
    effort: str
    ranges: str | None
    overrides: Overrides
    dynamic_shapes: DynamicShapes
    steps: int | None
    device: torch.device | None


@overload
def quantize(model: Model, batches: Iterable[Any], *, submodules: None = None, **options: Any) -> QuantizedModel: ...
@overload
def quantize(
    model: Model, batches: Iterable[Any], *, submodules: Sequence[str], **options: Any
) -> PartlyQuantizedModel: ...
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
    submodules: Sequence[str] | None = None,
    steps: int | None = None,
    device: str | torch.device | None = None,
    progress: bool | None = None,
    **unknown: Any,
) -> QuantizedModel | PartlyQuantizedModel:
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
        submodules: for a model that cannot be captured whole, the paths of the parts to quantize. `dynamic_shapes`
            then names their inputs as `path.input`.
        steps: how long "best" learns each block.
        device: where to work, and where the result lives. By default, where the model is.
        progress: whether to draw progress bars. By default, in terminals and notebooks.
    """
    _check_options(unknown, target, scheme, effort, ranges, overrides, steps)
    recipe = _Recipe(target, scheme, effort, ranges, overrides or {}, dynamic_shapes, steps, _usable_device(device))
    model = model.graph if isinstance(model, QuantizedModel) else model
    bind = binder_for(model, inputs)
    try:
        with showing_progress(progress), torch.inference_mode(False), torch.no_grad():
            if submodules is not None:
                return _quantize_parts(model, submodules, track(each_batch(batches), "Recording"), bind, recipe)
            return _quantize(model, track(each_batch(batches), "Calibrating"), bind, recipe)
    except torch.OutOfMemoryError as error:
        raise FxqError("The device ran out of memory. Use smaller batches, effort='fast', or device='cpu'.") from error


def _quantize(model: Model, batches: Iterable[Any], bind: Binder, recipe: _Recipe) -> QuantizedModel:
    def build(arguments: Mapping[str, Any], varying: Axes) -> Graph:
        graph = capture(model, arguments, recipe.dynamic_shapes, varying)
        if recipe.device:
            graph.to(recipe.device)
        compute_in_float32(graph)
        normalize(graph)
        place(graph, target=recipe.target, scheme=recipe.scheme, overrides=recipe.overrides)
        return graph

    graph, sample = calibrate_while_capturing(build, map(bind, batches), recipe.ranges or "minmax")
    graph._notes += bind.notes
    sqnr = refine(graph, sample, recipe.effort, recipe.ranges, recipe.steps)
    warn_if_inaccurate(graph, sample, sqnr, recipe.effort)
    quantized = QuantizedModel(graph, target=recipe.target)
    quantized.sqnr = sqnr
    return quantized


def _quantize_parts(
    model: Any, paths: Sequence[str], batches: Iterable[Any], bind: Binder, recipe: _Recipe
) -> PartlyQuantizedModel:
    check_parts(model, paths)
    overrides = overrides_by_part(module_types(model), recipe.overrides, paths)
    parts = {}
    for path, calls in record_calls(model, paths, batches, bind).items():
        part = model.get_submodule(path)
        own = dataclasses.replace(
            recipe, overrides=overrides[path], dynamic_shapes=shapes_of_part(recipe.dynamic_shapes, path, paths)
        )
        try:
            parts[path] = _quantize(part, calls, binder_for(part, None), own).to(device_of(part))
        except FxqError as error:
            raise FxqError(f"In the submodule {path!r}: {error}") from error
    return PartlyQuantizedModel(with_parts_replaced(model, parts))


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
