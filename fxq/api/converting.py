"""From a quantized model to one that runs on integers in PyTorch, and that model's saved form."""

import functools
import json
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fxq._support.files import PathLike
from fxq.backends.pytorch.graphs import IntegerModel
from fxq.backends.pytorch.layers import UNPACKED, Packer
from fxq.backends.pytorch.models import Integers, around_graph
from fxq.capture.skeleton import Skeleton
from fxq.errors import FxqError, SpeedWarning, first_line, some, warn
from fxq.execution.executor import Executor, release_weights
from fxq.execution.meter import sqnr_between
from fxq.ir import archive
from fxq.ir.graph import Graph
from fxq.modules.replacing import MisfitError, with_own_code
from fxq.onnx.probes import first_probes

_SOURCE = "_fxq_source"
_MARGIN_DB, _SAME_DB = 3.0, 35.0


@dataclass(frozen=True)
class Source:
    """What a converted model is built from again, before it is given its own tensors.

    Attributes:
        document: that of the quantized model's file.
        types: of that file's tensors, by name.
        ties: see `Packer`.
    """

    document: str
    types: Mapping[str, tuple[list[int], str]]
    has_own_code: bool
    ties: list[str]

    def __deepcopy__(self, memo: object) -> "Source":
        return self


@torch.no_grad()
def convert(
    graph: Graph, skeleton: Skeleton | None, document: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> nn.Module:
    graph._check_has_values()
    pack, model = Packer(), None
    has_requantizers = any(choice.requantizes for choice in (graph.plan or {}).values())
    if skeleton and (skeleton.generation is not None or not has_requantizers):  # else the graph is the faster
        try:
            model = _checked_modules(skeleton, graph, pack)
        except MisfitError as misfit:
            pack = Packer()
            warn(
                "The converted model runs its captured graph, so it takes only the captured arguments, and no cache: "
                f"{misfit}. With scheme='w8' or effort='fast' it may keep its own code.",
                UserWarning,
            )
    types_ = {name: (list(own.shape), str(own.dtype).removeprefix("torch.")) for name, own in tensors.items()}
    has_own_code, model = model is not None, model or _of_graph(graph, skeleton, pack)
    model = _finished(model, skeleton, Source(json.dumps(document), types_, has_own_code, pack.ties))
    if unpacked := _layers_by_kernel(model).get(UNPACKED):
        warn(
            f"No integer kernel on this device serves {some(unpacked)}. Such a layer is {UNPACKED}, "
            "which saves memory but no time.",
            SpeedWarning,
        )
    return model


@torch.no_grad()
def rebuilt(source: Source, graph: Graph, skeleton: Skeleton | None, tensors: Mapping[str, Tensor]) -> nn.Module:
    pack = Packer(source.ties)
    model = (
        with_own_code(skeleton, graph, Integers(pack))
        if skeleton and source.has_own_code
        else _of_graph(graph, skeleton, pack)
    )
    own = _tensors(model := _finished(model, skeleton, source))
    if {name: one.shape for name, one in own.items()} != {name: one.shape for name, one in tensors.items()}:
        raise FxqError("its tensors are not those of the model, as this version of transformers builds it")
    for name, tensor in own.items():
        tensor.data = tensors[name]
    return model


def _checked_modules(skeleton: Skeleton, graph: Graph, pack: Packer) -> Any:
    """The model with integer layers, if that is about as near to float as the simulation is."""
    model, signature = with_own_code(skeleton, graph, Integers(pack)), graph._signature
    feed, simulation = next(first_probes(graph)).to(graph.device), Executor(graph, quantized=True)
    args, kwargs = signature.parameters.unbind(signature.arguments.build(iter(feed.inputs)))
    try:
        actual = signature.result.flatten(model(*args, **kwargs), "The result")
    except Exception as error:
        raise MisfitError(f"its own code fails with {first_line(error)}") from error
    wanted, simulated = Executor(graph)(feed), simulation(feed)
    release_weights(simulation.steps)
    expected, found = (sqnr_between(graph, wanted, own, feed) for own in (simulated, actual))
    if not found >= min(expected - _MARGIN_DB, _SAME_DB):  # NaN too
        raise MisfitError(f"in its own code it has {found:.1f} dB, where {expected:.1f} are simulated")
    return model


def refuse_save_pretrained(model: nn.Module, way_out: str) -> None:
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = functools.partial(_refuse, way_out)


def _refuse(way_out: str, *_: object, **__: object) -> NoReturn:
    raise FxqError(
        f"from_pretrained could not read this model's quantized layers, and would give them random weights. {way_out}."
    )


def _of_graph(graph: Graph, skeleton: Skeleton | None, pack: Packer) -> nn.Module:
    return around_graph(skeleton, graph, pack) if skeleton else IntegerModel(graph, pack)


def _finished(model: nn.Module, skeleton: Skeleton | None, source: Source) -> nn.Module:
    if skeleton:
        model.config.dtype = dtype = getattr(torch, skeleton.dtype)
        for parameter in model.parameters():  # buffers, such as rotary rates, need their precision
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
    vars(model).update(
        {_SOURCE: source, "save": types.MethodType(_save, model), "summary": types.MethodType(_summary, model)}
    )
    refuse_save_pretrained(model, "Use its `save` and `fxq.load`")
    return model.eval()


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _save(model: nn.Module, path: PathLike) -> None:
    """Write one file, of the model's own size, that `fxq.load` reads."""
    archive.write(path, {"converted": vars(vars(model)[_SOURCE])}, _tensors(model))


def _layers_by_kernel(model: nn.Module) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path, module in model.named_modules():
        if type(module).__module__.startswith("fxq.") and isinstance(kernel := getattr(module, "kernel", None), str):
            found.setdefault(kernel, []).append(path.rpartition("kernels.")[2])
    return found


def _summary(model: nn.Module) -> str:
    """The model's size, and its kernels on its present device."""
    size = sum(tensor.nbytes for tensor in _tensors(model).values())
    lines = (f"  {len(paths)} x {kernel}: {some(paths, 2)}" for kernel, paths in _layers_by_kernel(model).items())
    return "\n".join([f"{type(model).__name__}: {size / 1e6:.1f} MB", *lines])
