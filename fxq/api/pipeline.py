"""The pipeline, top to bottom."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import torch
from torch import nn

from fxq._support.distributed import across_ranks, failing_together, gathered
from fxq._support.precision import without_autocast
from fxq._support.progress import showing_progress, track
from fxq._support.threads import exclusively
from fxq.analysis.budget import Budget, meet_budget
from fxq.analysis.capture_check import check_capture
from fxq.analysis.verdict import warn_if_constant, warn_if_inaccurate, warn_if_no_faster
from fxq.api.checkpoint_migration import Migration
from fxq.api.parts import Pipeline, run_on_parts
from fxq.api.quantized import PartlyQuantizedModel, QuantizedModel
from fxq.api.recipe import Recipe
from fxq.api.targets import DEFAULT_TARGET, TargetLike
from fxq.api.trainable import TrainableModel
from fxq.calibration.first_pass import FirstPass
from fxq.calibration.reservoir import Sample
from fxq.capture.adapters import merged
from fxq.capture.axes import Axes, DynamicShapes
from fxq.capture.batches import Binder, Select, each_batch
from fxq.capture.encoders import zero_padded_positions
from fxq.capture.experts import with_separate_experts
from fxq.capture.outcomes import read_only_in_training
from fxq.capture.pixels import EXTENSION, Pixels
from fxq.capture.skeleton import Skeleton
from fxq.capture.tracing import Model, binder_for, capture, unwrapped
from fxq.errors import FxqError, check_choice
from fxq.execution.executor import Observers
from fxq.execution.figures import OutputError, worst_of
from fxq.execution.sample import pieces
from fxq.ir.float32 import compute_in_float32
from fxq.ir.graph import Graph
from fxq.passes.efforts import PASSES, TRAINABLE_PASSES, requested_passes, trainable_passes_of_effort
from fxq.passes.protocol import Pass, is_narrow
from fxq.passes.smoothquant import complete_smoothing
from fxq.passes.trials import refine
from fxq.planning.insertion import without_quantizers
from fxq.planning.overrides import Overrides, resolve_overrides
from fxq.planning.schemes import Scheme, widths
from fxq.rewrite.engine import normalize
from fxq.training.decomposing import place_or_refuse
from fxq.training.norms import NORM_MODES
from fxq.training.preparing import Preparation
from fxq.training.quantizers import SCALE_MODES


@overload
def quantize(model: Model, batches: Iterable[Any], *, submodules: None = None, **options: Any) -> QuantizedModel: ...
@overload
def quantize(
    model: Model, batches: Iterable[Any], *, submodules: Sequence[str | type], **options: Any
) -> PartlyQuantizedModel: ...
def quantize(
    model: Model,
    batches: Iterable[Any],
    *,
    target: TargetLike = DEFAULT_TARGET,
    scheme: str | Scheme = "w8a8",
    effort: str = "balanced",
    passes: Sequence[Pass | str] = (),
    ranges: str | None = None,
    overrides: Overrides | None = None,
    min_sqnr: float | None = None,
    metric: Callable[[nn.Module], float] | None = None,
    max_drop: float | None = None,
    outputs: Sequence[str] | None = None,
    inputs: Select | None = None,
    pixels: Sequence[Any] | None = None,
    integer_outputs: bool = False,
    dynamic_shapes: DynamicShapes = None,
    submodules: Sequence[str | type] | None = None,
    steps: int | None = None,
    device: str | torch.device | None = None,
    distributed: bool = True,
    progress: bool | None = None,
    **unknown: Any,
) -> QuantizedModel | PartlyQuantizedModel:
    """Quantize `model`, which is left untouched.

    Args:
        model: an `nn.Module`, a `torch.fx.GraphModule`, an `ExportedProgram` or a `Graph`.
        batches: typical inputs, about 100 samples, read once. A batch is a tensor, an array, a tuple or list of
            arguments, or a mapping of keyword arguments. Labels are dropped.
        target: the runtime, by name, as a `Target` or as a `Backend`.
        scheme: `w<bits>a<bits>`, `w<bits>` for weights only, `w8a8-dynamic`, `fp8`, `fp8-e5m2`, or a `Scheme`.
        effort: "fast" only calibrates; "balanced" adds equalization, SmoothQuant and GPTQ; "best" adds AdaRound.
        passes: further ones, tried after the effort's: `Pass` instances, or the names of built-in ones.
        ranges: "minmax", "percentile", "mse" or "kl". By default, what the effort calls for.
        overrides: a scheme or "float" for modules, by path pattern or type. Of several that match, the last holds.
        min_sqnr: raise the precision of the cheapest layers until the worst figure of any output is this many dB.
        metric: a function from a model to a score, where higher is better.
        max_drop: raise the precision of the cheapest layers until `metric` is at most this far below the float model's.
        outputs: the names of those that count, for figures, warnings and budgets. By default, all float ones.
        inputs: a function from a batch to the model's arguments.
        pixels: the mean and standard deviation that the model's images are normalized with, after dividing by 255.
            The result then takes uint8 frames with the channels last. `batches` may hold either.
        integer_outputs: whether to quantize the outputs too. The file then gives their codes.
        dynamic_shapes: for each input that it names, the axes that take any size.
        submodules: for a model that cannot be captured whole, the parts to quantize, by path, pattern or type.
            `dynamic_shapes` and `outputs` then use names like `path.input`.
        steps: how long "best" learns each block.
        device: where to work, and where the result lives. By default, where the model is.
        distributed: whether, in a process group, every rank makes this call with its shard of the batches.
        progress: whether to draw progress bars. By default, in terminals and notebooks.

    Returns:
        A module that computes what the runtime will. With `submodules`, a copy of the model that holds such modules.

    Raises:
        FxqError: if an option is wrong, the model cannot be captured, a batch does not fit, or a budget cannot be met.
    """
    options = {name: value for name, value in locals().items() if name not in ("model", "batches", "unknown")}
    recipe = Recipe.of(options | unknown)
    with _working(recipe):
        if isinstance(model := _source(model), nn.Module):
            model = with_separate_experts(merged(unwrapped(model)))
        return _run(_quantize, model, batches, recipe)


@overload
def prepare_qat(model: Model, batches: Iterable[Any], *, submodules: None = None, **options: Any) -> TrainableModel: ...
@overload
def prepare_qat(
    model: Model, batches: Iterable[Any], *, submodules: Sequence[str | type], **options: Any
) -> PartlyQuantizedModel: ...
def prepare_qat(
    model: Model, batches: Iterable[Any], *, scales: str = "learned", batch_norm: str = "frozen", **options: Any
) -> TrainableModel | PartlyQuantizedModel:
    """Quantize `model`, which is left untouched, into a module that trains. It is returned in train mode.

    Its `model` is a copy of the user's own, whose Python runs as it did. Only the path of `eval()` is captured.

    Args:
        scales: "learned" with the weights, "averaged" over recent batches, or "frozen".
        batch_norm: "frozen" folds the statistics as they are; "updated" keeps updating them.
        options: those of `quantize`.

    Returns:
        A module with the model's own parameters. With `submodules`, a copy of the model that holds such modules.

    Raises:
        FxqError: as `quantize` does.
    """
    recipe = Recipe.of(options, ["scales", "batch_norm"])
    recipe.refuse_integer_interface()
    requested_passes(recipe.passes, TRAINABLE_PASSES)
    check_choice("kind of scales", scales, SCALE_MODES)
    check_choice("batch_norm mode", batch_norm, NORM_MODES)

    def pipeline(model: Model, batches: Iterator[Any], bind: Binder, recipe: Recipe) -> TrainableModel:
        return _prepare(model, batches, bind, recipe)._start(scales=scales, batch_norm=batch_norm)

    with _working(recipe):
        return _run(pipeline, _source(model), batches, recipe).train()  # type: ignore[return-value]


@contextlib.contextmanager
def _working(recipe: Recipe) -> Iterator[None]:
    with exclusively(), without_autocast(), showing_progress(recipe.progress), across_ranks(recipe.distributed):
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        except torch.OutOfMemoryError as error:
            way_out = "Use smaller batches, effort='fast', or device='cpu'."
            raise FxqError(f"The device ran out of memory. {way_out}") from error


def _source(model: Model) -> Model:
    return model.graph if isinstance(model, QuantizedModel) else model


def _run(
    pipeline: Pipeline, model: Model, batches: Iterable[Any], recipe: Recipe
) -> QuantizedModel | PartlyQuantizedModel:
    bind = binder_for(model, recipe.inputs)
    if recipe.pixels is not None:
        if isinstance(model, Graph) or not isinstance(model, nn.Module):
            raise FxqError("This model is already captured, and its inputs are settled. Give pixels= the nn.Module.")
        bind.pixels = Pixels.of(recipe.pixels)
        model = bind.pixels.before(unwrapped(model), bind.float_dtype)
    if recipe.submodules is not None:
        return run_on_parts(pipeline, model, track(each_batch(batches), "Recording"), bind, recipe)
    return pipeline(model, track(each_batch(batches), "Calibrating"), bind, recipe)


def _quantize(model: Model, batches: Iterator[Any], bind: Binder, recipe: Recipe) -> QuantizedModel:
    planner, requested = recipe.planner, requested_passes(recipe.passes, PASSES)
    passes = recipe.effort_passes()

    def placed(arguments: Mapping[str, Any], varying: Axes) -> Graph:
        graph = capture(model, arguments, recipe.dynamic_shapes, varying, may_switch_paths=True)
        graph = _normalized(graph, bind, recipe)
        planner.place(graph, planner.rewrite(graph, resolve_overrides(graph, recipe.overrides, planner.backend)))
        return graph

    graph, sample = _calibrated(placed, batches, bind, recipe, [*passes, *requested], keeps_unreached=False)
    skeleton = None if bind.pixels else Skeleton.of(model, graph, graph)
    of_capture = _checked(model, graph, sample)
    errors = refine(graph, sample, passes, requested, headroom=recipe.widens_ranges)
    # With fewer bits the user has asked for the error, and with passes of their own for just those.
    has_few_bits = min(widths(planner.scheme)) < 8 or is_narrow(graph.modules())
    if not (passes or requested or has_few_bits) and (worst := worst_of(errors)).is_far:
        graph._notes.append(f"effort='fast' gave only {worst.worst_db:.1f} dB, so 'balanced' was used.")
        recipe = dataclasses.replace(recipe, effort="balanced")
        errors = refine(graph, sample, recipe.effort_passes(), (), headroom=recipe.widens_ranges)
    errors = _finished(graph, sample, errors, recipe)
    warn_if_inaccurate(graph, sample, errors, recipe.effort)
    warn_if_no_faster(graph)
    quantized = QuantizedModel(graph)
    quantized.output_errors, quantized._skeleton = [*errors, *of_capture], skeleton
    quantized.sqnr = min(error.worst_db for error in quantized.output_errors)
    return quantized


def _prepare(model: Model, batches: Iterator[Any], bind: Binder, recipe: Recipe) -> TrainableModel:
    planner, preparation, first = recipe.planner, Preparation(model), list(itertools.islice(batches, 1))
    passes = trainable_passes_of_effort(recipe.effort, recipe.ranges, recipe.steps, planner)
    requested = requested_passes(recipe.passes, TRAINABLE_PASSES)
    zero_padded_positions(preparation.model)
    with failing_together():
        example = bind(first[0]) if first else {}
        unread = (*bind.parameters.unread, *read_only_in_training(preparation.model, bind.parameters, example))
    bind.parameters = dataclasses.replace(bind.parameters, unread=next(filter(None, gathered(unread)), ()))

    def placed(arguments: Mapping[str, Any], varying: Axes) -> Graph:
        graph = _normalized(preparation.capture(arguments, recipe.dynamic_shapes, varying, planner), bind, recipe)
        place_or_refuse(graph, planner, resolve_overrides(graph, recipe.overrides, planner.backend))
        return graph

    batches = itertools.chain(first, batches)
    graph, sample = _calibrated(placed, batches, bind, recipe, [*passes, *requested], keeps_unreached=True)
    teacher = without_quantizers(graph)
    _checked(preparation.model, graph, sample)
    _finished(graph, sample, refine(graph, sample, passes, requested, headroom=recipe.widens_ranges), recipe)
    if passes or requested:
        complete_smoothing(graph)
    migration = Migration(planner.scheme, recipe.overrides, recipe.min_sqnr is not None or recipe.metric is not None)
    return TrainableModel(preparation, graph, teacher, migration, distributed=recipe.distributed)


def _normalized(graph: Graph, bind: Binder, recipe: Recipe) -> Graph:
    graph = graph.to(recipe.device)
    graph._signature = dataclasses.replace(graph._signature, parameters=bind.parameters)
    for name in recipe.outputs or ():
        check_choice("output", name, graph.outputs)
    graph._counted_outputs = tuple(recipe.outputs or ())
    graph.extensions |= {EXTENSION: list(map(list, dataclasses.astuple(bind.pixels)))} if bind.pixels else {}
    compute_in_float32(graph)
    normalize(graph)
    return graph


def _calibrated(
    placed: Callable[[Mapping[str, Any], Axes], Graph],
    batches: Iterator[Any],
    bind: Binder,
    recipe: Recipe,
    passes: Sequence[Pass],
    *,
    keeps_unreached: bool,
) -> tuple[Graph, Sample]:
    def observers(graph: Graph) -> Observers:
        return passes[0]._calibration_observers(graph) if passes else {}

    calls, ranges = map(bind, batches), recipe.ranges or "minmax"
    first = FirstPass(placed, calls, ranges, observers, keeps_unreached=keeps_unreached)
    first.graph._notes += bind.notes
    return first.graph, first.sample


def _checked(model: Model, graph: Graph, sample: Sample) -> list[OutputError]:
    """Returns the errors of the capture."""
    with failing_together():
        of_capture = check_capture(model, graph, sample.typical)
        warn_if_constant(graph, sample.feeds)
    return of_capture


def _finished(graph: Graph, sample: Sample, errors: list[OutputError], recipe: Recipe) -> list[OutputError]:
    """Meet the budget, and keep a little input for the checks of export. Returns the errors as they then are."""
    if recipe.has_budget:
        budget = Budget(recipe.min_sqnr, recipe.metric, recipe.max_drop, recipe.widens_ranges)
        errors = meet_budget(graph, sample, budget, recipe.planner, recipe.overrides)
    graph._sample = [tensor.to("cpu", copy=True) for tensor in next(pieces(graph, sample.typical[0], 2)).inputs]
    graph._extremes = [feed.to(torch.device("cpu")).inputs for feed in sample.extremes]
    return errors
