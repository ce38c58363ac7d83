"""A converted model: building it, saving it, and building it again from its file."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.files import PathLike
from fxq.backends.pytorch.graphs import IntegerModel
from fxq.backends.pytorch.layers import UNPACKED, IntegerLayers, WeightHolder
from fxq.backends.pytorch.own_code import with_own_code
from fxq.capture.calls import with_forward
from fxq.capture.skeleton import Skeleton
from fxq.errors import FxqError, SpeedWarning, first_line, some, warn
from fxq.execution.comparing import compare
from fxq.execution.executor import Executor
from fxq.execution.probes import first_probes
from fxq.ir import archive, codec
from fxq.ir.graph import Graph
from fxq.ir.signature import Signature
from fxq.modules.hollowing import HollowModel
from fxq.modules.replacing import MisfitError, refuse_save_pretrained, with_quantized_layers

_EXACT_DB = 38.0  # beyond this, the bfloat16 inputs of some kernels decide


@torch.no_grad()
def convert(graph: Graph, skeleton: Skeleton | None, hollow: HollowModel | None = None) -> nn.Module:
    """A skeleton's code runs on the graph's layers. Where it does not, the graph runs, inside `hollow` if given."""
    graph._check_has_values()
    model: Any = None
    hollow = hollow if hollow and hollow.fits(graph) else None
    has_requantizers = any(choice.requantizes for choice in (graph.plan or {}).values())
    if skeleton and (skeleton.generation is not None or not has_requantizers):  # else the graph is the faster
        try:
            model = _checked(_built(graph, skeleton, IntegerLayers(graph), keeps_code=True), graph)
        except MisfitError as misfit:
            if hollow is None:
                warn(
                    "The converted model runs its captured graph, so it takes only the captured arguments, and no "
                    f"cache: {misfit}. With scheme='w8' or effort='fast' it may keep its own code.",
                    UserWarning,
                )
    if runs_graph := model is None:
        model = _built(graph, skeleton, layers := IntegerLayers(graph))
    if skeleton:
        model.config.dtype = dtype = getattr(torch, skeleton.dtype)
        for parameter in model.parameters():  # buffers, such as rotary rates, need their precision
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
    if unpacked := _layers_by_kernel(model).get(UNPACKED):
        warn(
            f"No integer kernel on this device serves {some(unpacked)}. Such a layer is {UNPACKED}, "
            "which saves memory but no time.",
            SpeedWarning,
        )
    if runs_graph and hollow:
        return _with_methods(with_own_code(hollow, graph, layers, model), model)
    return model


def _checked(model: nn.Module, graph: Graph) -> nn.Module:
    """`model`, if it is about as near to float as the simulation is."""
    batch, simulation = next(first_probes(graph)).to(graph.device), Executor(graph, quantized=True)
    try:
        found = compare(graph, functools.partial(run, model, graph._signature), [batch], [simulation(batch)])
    except Exception as error:
        raise MisfitError(f"its own code fails with {first_line(error)}") from error
    if found.is_worse(_EXACT_DB):
        raise MisfitError(f"in its own code it has {found.sqnr:.1f} dB, where {found.predicted:.1f} are simulated")
    return model


@torch.no_grad()
def _built(graph: Graph, skeleton: Skeleton | None, layers: IntegerLayers, *, keeps_code: bool = False) -> Any:
    """With a `skeleton` it has the model's class. It runs that class's code if it `keeps_code`, or else the graph."""
    if skeleton and keeps_code:
        model = with_quantized_layers(skeleton, graph, layers)
    else:
        model = _around_graph(skeleton, graph, layers) if skeleton else IntegerModel(graph, layers)
    description, tensors = codec.encode(graph)
    tensors |= skeleton.tensors if skeleton else {}
    source = {  # all that `restored` needs to build the same modules
        "document": json.dumps({"graph": description, "quantized": {"skeleton": skeleton and skeleton.as_data()}}),
        "types": {name: (tensor.shape, str(tensor.dtype).removeprefix("torch.")) for name, tensor in tensors.items()},
        "has_own_code": keeps_code,
        "ties": layers.ties,
    }
    vars(model)["_fxq_source"] = source
    return _with_methods(model, model)


def _with_methods(model: nn.Module, converted: nn.Module) -> nn.Module:
    """`converted` holds the integers: it is `model`, or lies within it."""
    vars(model).update(save=functools.partial(save, converted), summary=functools.partial(summary, model, converted))
    refuse_save_pretrained(model, "Use its `save` and `fxq.load`")
    return model.eval()


def save(model: nn.Module, path: PathLike) -> None:
    """Write one file, of the model's own size, that `fxq.load` reads."""
    archive.write(path, {"converted": model._fxq_source}, _tensors(model))


def restored(
    source: Mapping[str, Any], tensors: Mapping[str, Tensor], decode: Callable[[Any, Any], Graph]
) -> tuple[nn.Module, Signature]:
    """It is built from a graph whose tensors are all ones, and then given the saved ones."""
    types, document = source["types"].items(), json.loads(source["document"])
    ones = {name: torch.ones((), dtype=getattr(torch, dtype)).expand(shape) for name, (shape, dtype) in types}
    graph = decode(document["graph"], ones)
    skeleton = Skeleton.from_data(document["quantized"]["skeleton"], ones)
    model = _built(graph, skeleton, IntegerLayers(graph, source["ties"]), keeps_code=source["has_own_code"])
    built = _tensors(model)
    if {name: one.shape for name, one in built.items()} != {name: one.shape for name, one in tensors.items()}:
        raise FxqError("its tensors are not those of the model, as this version of transformers builds it")
    for name, tensor in built.items():
        tensor.data = tensors[name]
    if skeleton:
        model.config.dtype = getattr(torch, skeleton.dtype)
    return model, graph._signature


def run(model: nn.Module, signature: Signature, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """From the inputs of its graph to the outputs."""
    args, kwargs = signature.parameters.unbind(signature.arguments.build(iter(inputs)))
    return signature.result.flatten(model(*args, **kwargs), "The result")


def _layers_by_kernel(model: nn.Module) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path, module in model.named_modules():
        if isinstance(module, WeightHolder) and module.kernel:
            found.setdefault(module.kernel, []).append(path.rpartition("kernels.")[2])
    return found


def summary(model: nn.Module, converted: nn.Module) -> str:
    """The model's size, and its kernels on its present device."""
    size = sum(tensor.nbytes for tensor in _tensors(model).values())
    lines = (f"  {len(paths)} x {kernel}: {some(paths, 2)}" for kernel, paths in _layers_by_kernel(converted).items())
    return "\n".join([f"{type(model).__name__}: {size / 1e6:.1f} MB", *lines])


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _around_graph(skeleton: Skeleton, graph: Graph, layers: IntegerLayers) -> Any:
    """It has the model's class and configuration, and takes the arguments that were captured."""
    model = skeleton.hollow_model()
    tensors = (*model.named_parameters(recurse=False), *model.named_buffers(recurse=False))
    for name, _ in (*model.named_children(), *tensors):
        delattr(model, name)
    model.integer_graph = IntegerModel(graph, layers)
    # transformers reads `dtype` and `device` from a parameter.
    model.placeholder = nn.Parameter(torch.empty(0, device=graph.device), requires_grad=False)
    model.forward = with_forward(model, _run_graph)
    return model


def _run_graph(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model.integer_graph(*args, **kwargs)
