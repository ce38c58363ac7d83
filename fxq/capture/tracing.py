"""From a model and one batch to a Graph."""

import functools
import inspect
import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from fxq._support import internals
from fxq._support.internals import GuardOnDataDependentSymNode, tree_unflatten
from fxq._support.threads import exclusively
from fxq.capture import axes as dynamic
from fxq.capture.adapters import base_model
from fxq.capture.axes import Axes, DynamicShapes
from fxq.capture.batches import Binder, Select
from fxq.capture.branches import Branch, Place, watching_branches
from fxq.capture.convert import Converter, finish, is_user_file
from fxq.capture.encoders import zero_padded_positions
from fxq.capture.exporting import export, hollow_parameters, quiet_tracing
from fxq.capture.images import is_single_image
from fxq.capture.mutation import make_pure
from fxq.capture.packed import unpacking_sequences
from fxq.capture.pixels import EXTENSION, Pixels
from fxq.capture.recurrences import whole_recurrences
from fxq.capture.shallow import copy_in_mode
from fxq.capture.shortcuts import holds_with_few_rows
from fxq.capture.skeleton import is_transformers_model
from fxq.capture.symbolic import Remedy, remedy_for
from fxq.capture.tensors import check_is_loaded
from fxq.capture.trial import Trial, device_of, devices_of, keeping_random_state
from fxq.capture.widening import Path, widest_graph
from fxq.errors import FxqError, first_line, some
from fxq.ir import storage
from fxq.ir.float32 import compute_in_float32
from fxq.ir.graph import Graph
from fxq.ir.signature import Parameters, Signature
from fxq.ir.trees import Tree

Model = nn.Module | ExportedProgram

_NONE = Tree("constant", value=None)
_PARTS = "quantize the parts around it with submodules=[...]"


def trace(model: Model, example: Any, *, inputs: Select | None = None, dynamic_shapes: DynamicShapes = None) -> Graph:
    """Capture `model`, as it runs in eval mode, into a Graph with its own copy of the weights.

    In-place operators become pure, and `no_grad` and autocast regions are flattened.

    Args:
        model: an `nn.Module`, a `torch.fx.GraphModule` or an `ExportedProgram`.
        example: one batch.
        inputs: a function from the batch to the model's arguments.
        dynamic_shapes: for each input that it names, the axes that take any size.

    Returns:
        A graph that is called like the model.

    Raises:
        FxqError: if the batch does not fit the model, or `torch.export` cannot capture it.
    """
    bind = binder_for(model, inputs)
    graph = capture(model, next(bind.calls([example])), dynamic_shapes, {}, may_switch_paths=True)
    if bind.parameters.image_by_image:
        graph._signature = replace(graph._signature, parameters=bind.parameters)
    graph._notes += bind.notes
    graph._own_weights()
    return graph


def binder_for(model: Model, select: Select | None) -> Binder:
    if isinstance(model, Graph):
        floats = (described.dtype for described in model._signature.inputs if described.dtype.is_floating_point)
        pixels = Pixels.of(model.extensions[EXTENSION]) if EXTENSION in model.extensions else None
        arguments = model._signature.arguments
        captured = {name for name, tree in zip(arguments.keys, arguments.children, strict=True) if tree != _NONE}
        return Binder(
            model._signature.parameters, select, next(floats, torch.float32), pixels=pixels, captured=captured
        )
    if isinstance(model, ExportedProgram):
        return Binder(_program_call(model)[0], select)
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise FxqError(
            f"The model is a {type(model).__name__}. Pass an eager nn.Module, an ExportedProgram or a Graph."
        )
    check_is_loaded(model)
    return Binder.for_model(unwrapped(model), select)


@exclusively()
def capture(
    model: Model,
    arguments: Mapping[str, Any],
    dynamic_shapes: DynamicShapes,
    varying: Axes,
    *,
    may_switch_paths: bool = False,
) -> Graph:
    """The graph shares the model's weights, until `_own_weights`.

    `varying` are axes whose size differs between batches. With `may_switch_paths`, the graph may take another branch
    than the example does, if that serves more sizes.
    """
    if isinstance(model, Graph | ExportedProgram) and dynamic_shapes is not None:
        raise FxqError("This model is already captured, and its axes are settled. Give dynamic_shapes where it was.")
    if isinstance(model, Graph):
        model._check_has_values()
        return model.copy()
    if isinstance(model, ExportedProgram):
        parameters, given, result = _program_call(model)
        with quiet_tracing():
            return _to_path(model, parameters, Tree.of(given, "An argument"), result, {}, None).graph
    return _capture_module(unwrapped(model), arguments, dynamic_shapes, varying, may_switch_paths)


def input_names(arguments: Tree) -> list[str]:
    return ["_".join(map(str, path)) for path in arguments.leaf_paths()]


class _ExportError(FxqError):
    """`torch.export` failed, which it may not with fewer dynamic axes."""


class _FlatCall(nn.Module):
    """The model as a function of a list of tensors, so that export needs to know none of the user's classes."""

    def __init__(self, model: nn.Module, parameters: Parameters, arguments: Tree) -> None:
        super().__init__()
        self.model = copy_in_mode(model, hollow_parameters(model))
        zero_padded_positions(self.model)
        self.redirecting = lambda: internals.redirecting_calls(model, self.model)
        results: list[Tree] = []  # export restores a module's attributes, so the answer leaves through a closure
        self.call = lambda tensors: parameters.unbind(arguments.build(iter(tensors)))
        self.keep, self.result = results.append, lambda: results[-1]

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        args, kwargs = self.call(tensors)
        with self.redirecting(), unpacking_sequences(self.model), whole_recurrences(self.model):
            result = self.model(*args, **kwargs)
        self.keep(tree := Tree.of(result, "The model's result"))
        return tree.flatten(result, "The model's result")


def _capture_module(
    model: nn.Module, arguments: Mapping[str, Any], dynamic_shapes: DynamicShapes, varying: Axes, may_switch_paths: bool
) -> Graph:
    parameters = binder_for(model, None).parameters
    if _takes_use_cache(base_model(model)) and arguments.get("use_cache") is None:
        arguments = {**arguments, "use_cache": False}  # a key-value cache is an object, not a tensor
    tree = Tree.of(dict(arguments), "The argument ")
    examples = dict(zip(input_names(tree), tree.flatten(arguments, "batch"), strict=True))
    usual = dynamic.default_axes(model, examples)
    if len(examples) == 1 and is_single_image(model, arguments[first := tree.leaf_paths()[0][0]]):
        examples, usual = {first: arguments[first][0]}, {first: {1: "height", 2: "width"}}
    if not examples:
        raise FxqError("The batch holds no tensor. Convert it, with return_tensors='pt' for a tokenizer.")
    choices = devices_of(model)
    devices = _check_that_it_runs(model, parameters, tree, examples) if len(choices) > 1 else choices * len(examples)
    examples = {name: tensor.to(device) for (name, tensor), device in zip(examples.items(), devices, strict=True)}
    requested = dynamic.requested_axes(dynamic_shapes, examples)
    remedies: dict[object, Remedy] = {}

    @quiet_tracing()
    def traced(axes: Axes, forced: Mapping[Place, bool]) -> Path:
        flat = _FlatCall(model, parameters, tree)
        try:
            with ExitStack() as stack, watching_branches(forced) as (branches, shortcuts):
                for remedy in remedies.values():
                    stack.enter_context(remedy())
                program = export(flat, list(examples.values()), list(axes.values()))
        except (FxqError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if (found := remedy_for(error)).keys() <= remedies.keys():
                raise _ExportError(_explained(error, model)) from error
            remedies.update(found)
            return traced(axes, forced)
        path = _to_path(program, parameters, tree, flat.result(), axes, model, branches)
        if shortcuts and not holds_with_few_rows(model, path.graph, list(examples.values())):
            raise FxqError(_freezes_a_branch(f" at {some(dict.fromkeys(map(str, shortcuts)))}"))
        return path

    def with_known(guess: Axes) -> Axes:
        return {name: requested.get(name, guess.get(name, {}) | varying.get(name, {})) for name in examples}

    attempts = [with_known(guess) for guess in (usual, dynamic.batch_axes(examples), {})]
    failure = None
    for axes in (axes for index, axes in enumerate(attempts) if axes not in attempts[:index]):
        try:
            path = traced(axes, {})
        except _ExportError as error:
            if failure is None:
                _check_that_it_runs(model, parameters, tree, examples)
            if isinstance((failure := error).__cause__, GuardOnDataDependentSymNode) and axes is not attempts[0]:
                break
        else:
            retrace = functools.partial(traced, axes) if may_switch_paths else None
            graph = widest_graph(model, list(examples.values()), path, retrace)
            for described in graph._signature.inputs:
                wanted = {0, *requested.get(described.name, ())} & attempts[0][described.name].keys()
                graph._notes += [
                    f"The model fixes axis {axis} of {described.name!r} at {described.shape[axis]}."
                    for axis in sorted(wanted - described.axes.keys())
                ]
            return graph
    assert failure is not None
    raise FxqError(str(failure)) from failure.__cause__


def _takes_use_cache(model: nn.Module) -> bool:
    """Some models of transformers take it only among their further keywords."""
    takes = inspect.signature(model.forward).parameters
    has_cache = getattr(getattr(model, "config", None), "use_cache", False) and {"cache", "past_key_values"} & {*takes}
    return "use_cache" in takes or bool(has_cache and "kwargs" in takes and is_transformers_model(model))


def _to_path(
    program: ExportedProgram,
    parameters: Parameters,
    arguments: Tree,
    result: Tree,
    axes: Axes,
    model: nn.Module | None,
    branches: Sequence[Branch] | None = None,
) -> Path:
    fakes = [value for value in _user_inputs(program) if isinstance(value, Tensor)]
    taken = dynamic.describe_inputs(
        program, dict(zip(axes or input_names(arguments), fakes, strict=True)), axes, branches
    )
    # A graph lives on one device, also where its model is spread over several.
    fallback = fakes[0].device if model is None else device_of(model)
    prefix, device = "" if model is None else "model.", next((t.device for t in fakes if not t.is_cpu), fallback)
    converter = Converter(program, prefix, device)
    if not make_pure(converter.module):
        converter = Converter(program.run_decompositions({}), prefix, device)
    finish(converter.module)
    storage.retarget(converter.module, device)
    names = _output_names(result, taken.inputs)
    signature = Signature(parameters, arguments, taken.inputs, taken.conditions, result, names)
    origin = type(program if model is None else model)
    graph = Graph(converter.module, signature, origin.__name__, _qualified(origin))
    graph._module_types = converter.module_types if model is None else module_types(model)
    graph._shared_memory = frozenset(converter.shared_memory)
    if converter.has_autocast:
        compute_in_float32(graph)
    return Path(graph, taken.branches)


def _output_names(result: Tree, inputs: tuple[Any, ...]) -> tuple[str, ...]:
    names: list[str] = []
    if result.kind == "list" and [item.kind for item in result.children] == ["dict"]:  # of a detector's one image
        [result] = result.children
    for path in result.leaf_paths():
        name = "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
        while name in names or any(name == described.name for described in inputs):
            name += "_out"
        names.append(name)
    return tuple(names)


def _user_inputs(program: ExportedProgram) -> list[Any]:
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return [node.meta["val"] for spec, node in pairs if spec.kind == InputKind.USER_INPUT]


def _program_call(program: ExportedProgram) -> tuple[Parameters, dict[str, Any], Tree]:
    """The parameters, example arguments and result of a program."""
    args, kwargs = tree_unflatten(_user_inputs(program), program.call_spec.in_spec)
    declared = program.module_call_graph[0].signature.forward_arg_names or ()
    names = [*declared, *(f"input_{index}" for index in range(len(args)))][: len(args)]
    given = dict(zip(names, args, strict=True)) | kwargs
    pairs = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    leaves = [
        node.meta["val"] if hasattr(node, "meta") else node
        for spec, node in pairs
        if spec.kind == OutputKind.USER_OUTPUT
    ]
    result = Tree.of(tree_unflatten(leaves, program.call_spec.out_spec), "The model's result")
    return Parameters(tuple(given)), given, result


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside wrappers that only change where and how it runs."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(inner) if (inner := internals.uncompiled(model)) is not None else model


def _qualified(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def module_types(model: nn.Module) -> dict[str, list[str]]:
    modules = model.named_modules(remove_duplicate=False)
    return {path: [_qualified(cls) for cls in type(module).__mro__[:-1]] for path, module in modules}


def _check_that_it_runs(
    model: nn.Module, parameters: Parameters, arguments: Tree, examples: Mapping[str, Tensor]
) -> list[torch.device]:
    """Returns the device that each input must be on."""
    args, kwargs = parameters.unbind(arguments.build(iter(examples.values())))
    try:
        with keeping_random_state(model):
            (trial := Trial(model))(*args, **kwargs)
        return trial.devices
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        given = ", ".join(f"{name}: {tensor.dtype}{list(tensor.shape)}" for name, tensor in examples.items())
        raise FxqError(
            f"A batch does not fit the model: it fails on ({given}){_where(error)}: {first_line(error)}. Pass batches "
            "that it runs on, or inputs=, a function from a batch to its arguments."
        ) from error


def _explained(error: Exception, model: nn.Module) -> str:
    scripted = (path for path, module in model.named_modules() if isinstance(module, torch.jit.ScriptModule))
    if (path := next(scripted, None)) and not isinstance(error, GuardOnDataDependentSymNode):
        return (
            f"torch.export cannot capture the model, whose part {path!r} is TorchScript: {first_line(error)}. Use the "
            f"eager module that it was made from, or {_PARTS}."
        )
    if isinstance(error, GuardOnDataDependentSymNode):
        return _freezes_a_branch(_where(error))
    return f"torch.export cannot capture the model{_where(error)}: {first_line(error)}. Change that, or {_PARTS}."


def _freezes_a_branch(where: str) -> str:
    return (
        f"The model's control flow depends on the values in a tensor{where}, and a graph would freeze one branch. "
        f"Write it with torch.cond, torch.where or, to suppress boxes, torchvision.ops.nms; or {_PARTS}."
    )


def _where(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    return f" at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
