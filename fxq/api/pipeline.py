"""The pipeline, top to bottom."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import torch
from torch import nn

from fxq._support.distributed import across_ranks, failing_together, gathered
from fxq._support.memory import collect_garbage, collecting_quickly
from fxq._support.precision import without_autocast
from fxq._support.progress import showing_progress, track
from fxq._support.threads import exclusively
from fxq.analysis.capture_check import check_capture
from fxq.analysis.verdict import warn_if_constant, warn_if_inaccurate, warn_if_slower
from fxq.api.checkpoint_migration import Migration
from fxq.api.job import Job, TrainingJob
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
from fxq.capture.deferring import deferred_if_large
from fxq.capture.encoders import zero_padded_positions
from fxq.capture.experts import with_separate_experts
from fxq.capture.outcomes import read_only_in_training
from fxq.capture.pixels import EXTENSION, Pixels
from fxq.capture.skeleton import Skeleton
from fxq.capture.tracing import Model, binder_for, capture, unwrapped
from fxq.errors import FxqError, check_choice
from fxq.execution.figures import OutputError
from fxq.ir.float32 import compute_in_float32
from fxq.ir.graph import Graph
from fxq.modules.hollowing import HollowModel
from fxq.passes.efforts import TRAINABLE_PASSES, requested_passes
from fxq.passes.protocol import Pass
from fxq.planning.insertion import without_quantizers
from fxq.planning.overrides import Overrides
from fxq.planning.schemes import Scheme
from fxq.planning.sizes import reserve
from fxq.rewrite.engine import normalize
from fxq.training.norms import NORM_MODES
from fxq.training.preparing import Preparation
from fxq.training.quantizers import SCALE_MODES

_calls = itertools.count()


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
    scheme: str | Scheme | None = None,
    effort: str = "balanced",
    passes: Sequence[Pass | str] = (),
    ranges: str | None = None,
    overrides: Overrides | None = None,
    min_sqnr: float | None = None,
    metric: Callable[[nn.Module], float] | None = None,
    max_drop: float | None = None,
    max_size: float | None = None,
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
            By default `w8a8`, but for the layers that are faster or much more accurate with float activations.
        effort: "fast" only calibrates; "balanced" adds equalization, SmoothQuant and GPTQ; "best" adds AdaRound.
        passes: further ones, tried after the effort's: `Pass` instances, or the names of built-in ones.
        ranges: "minmax", "percentile", "mse" or "kl". By default, what the effort calls for.
        overrides: a scheme or "float" for modules, by path pattern or type. Of several that match, the last holds.
        min_sqnr: the dB that the worst figure of any output must reach. By default 20, for schemes of 8 bits or more.
        metric: a function from a model to a score, where higher is better.
        max_drop: raise the precision of the cheapest layers until `metric` is at most this far below the float model's.
        max_size: the MB that the file may have. The weights get the most accurate mixture of widths within that.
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
    with _working(model, recipe):
        if isinstance(model := _source(model), nn.Module):
            model = merged(unwrapped(model))
            model = with_separate_experts(model if submodules else deferred_if_large(model))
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
    It is exported once, to a temporary place, so that a warning can tell what `export` would refuse after training.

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

    with _working(model, recipe):
        return _run(pipeline, _source(model), batches, recipe).train()  # type: ignore[return-value]


@contextlib.contextmanager
def _working(model: Model, recipe: Recipe) -> Iterator[None]:
    if next(_calls):  # the results of earlier ones may be garbage by now
        collect_garbage(beside=model)
    with exclusively(), without_autocast(), showing_progress(recipe.progress), across_ranks(recipe.distributed):
        try:
            with collecting_quickly(beside=model), torch.inference_mode(False), torch.no_grad():
                yield
        except torch.OutOfMemoryError as error:
            way_out = "Use smaller batches, effort='fast', or device='cpu'."
            raise FxqError(f"The device ran out of memory. {way_out}") from error


def _source(model: Model) -> Model:
    return model.graph if isinstance(model, QuantizedModel) else model


def _run(
    pipeline: Pipeline, model: Model, batches: Iterable[Any], recipe: Recipe
) -> QuantizedModel | PartlyQuantizedModel:
    recipe.planner.backend._check_model(unwrapped(model) if isinstance(model, nn.Module) else model)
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
    job, captured = Job(recipe), functools.partial(capture, model, may_switch_paths=True)
    graph, sample = _calibrated(job, model, captured, batches, bind, recipe, keeps_unreached=False)
    skeleton = None if bind.pixels else Skeleton.of(model, graph, graph)
    of_capture = _checked(model, graph, sample)
    graph, errors = job.finished(graph, sample)
    warn_if_inaccurate(graph, sample, errors, job.recipe.effort)
    warn_if_slower(graph)
    del job  # with the graph that it started from
    collect_garbage(beside=graph)
    graph._own_weights()
    quantized = QuantizedModel(graph)
    quantized.output_errors, quantized._skeleton = [*errors, *of_capture], skeleton
    quantized._hollow = None if bind.pixels else HollowModel.of(model, graph)
    quantized.sqnr = min(error.worst_db for error in quantized.output_errors)
    return quantized


def _prepare(model: Model, batches: Iterator[Any], bind: Binder, recipe: Recipe) -> TrainableModel:
    job, preparation, first = TrainingJob(recipe), Preparation(model), list(itertools.islice(batches, 1))
    zero_padded_positions(preparation.model)
    with failing_together():
        example = bind(first[0]) if first else {}
        unread = (*bind.parameters.unread, *read_only_in_training(preparation.model, bind.parameters, example))
    bind.parameters = dataclasses.replace(bind.parameters, unread=next(filter(None, gathered(unread)), ()))
    batches = itertools.chain(first, batches)
    captured = functools.partial(preparation.capture, planner=recipe.planner)
    graph, sample = _calibrated(job, preparation.model, captured, batches, bind, recipe, keeps_unreached=True)
    teacher = without_quantizers(graph)
    _checked(preparation.model, graph, sample)
    graph, _ = job.finished(graph, sample)
    migration = Migration(recipe.planner.scheme, recipe.overrides, recipe.goal.is_budget)
    return TrainableModel(preparation, graph, teacher, migration, distributed=recipe.distributed)


def _normalized(graph: Graph, bind: Binder, recipe: Recipe) -> Graph:
    graph = graph.to(recipe.device)
    graph._signature = dataclasses.replace(graph._signature, parameters=bind.parameters)
    for name in recipe.outputs or ():
        check_choice("output", name, graph.outputs)
    graph._counted_outputs = tuple(recipe.outputs or ())
    graph.extensions |= {EXTENSION: list(map(list, dataclasses.astuple(bind.pixels)))} if bind.pixels else {}
    compute_in_float32(graph)
    normalize(graph, skip=recipe.planner.backend._skipped_rules)
    return graph


def _calibrated(
    job: Job,
    model: Model,
    captured: Callable[..., Graph],
    batches: Iterator[Any],
    bind: Binder,
    recipe: Recipe,
    *,
    keeps_unreached: bool,
) -> tuple[Graph, Sample]:
    def placed(arguments: Mapping[str, Any], varying: Axes) -> Graph:
        source = _normalized(captured(arguments, recipe.dynamic_shapes, varying), bind, recipe)
        reserve(source, recipe.planner.backend._metadata_bytes(model, source), recipe.goal.max_bytes)
        return job.placed(source)

    first = FirstPass(
        placed, bind.calls(batches), recipe.ranges or "minmax", job.observers, keeps_unreached=keeps_unreached
    )
    first.graph._notes += bind.notes
    return first.graph, first.sample


def _checked(model: Model, graph: Graph, sample: Sample) -> list[OutputError]:
    """Returns the errors of the capture."""
    with failing_together():
        of_capture = check_capture(model, graph, sample.typical)
        warn_if_constant(graph, sample.batches)
    collect_garbage(beside=graph)
    return of_capture
