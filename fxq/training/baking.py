"""From a graph in training to one that exports."""

import copy

import torch
from torch import Tensor, nn

from fxq._support.threads import exclusively
from fxq.ir.graph import Graph
from fxq.ir.views import Operation
from fxq.quant.placement import prefer_channels_last
from fxq.rewrite.engine import normalize
from fxq.training.quantizers import TrainableBias, TrainableWeight

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


@exclusively()
@torch.no_grad()
def bake(graph: Graph) -> Graph:
    """A copy with plain quantizers, and with every fold computed."""
    shared = {id(op.quantizer): op.quantizer for op in graph.operations.values() if op.quantizer}
    tensors = (variable.value for variable in graph.variables.values() if variable.is_parameter)
    baked = copy.deepcopy(graph, shared | {id(tensor): _frozen(tensor) for tensor in tensors})
    plain: dict[nn.Module, Operation] = {}
    sites = [op for op in baked.operations.values() if op.quantizer]
    for site in sorted(sites, key=lambda site: isinstance(site.quantizer, TrainableBias)):  # they need the others
        _bake_site(site, plain)
    for op in list(baked.operations.values()):
        if op._origin.get("smooths") and op.type in _NEUTRAL and op["other"].value.eq(_NEUTRAL[op.type]).all():
            baked.remove(op)
    normalize(baked)
    for site in list(baked.operations.values()):
        if site.quantizer:
            _merge_with_twin(site)
    prefer_channels_last(baked)
    return baked.requires_grad_(False).eval()


def _frozen(tensor: Tensor) -> Tensor:
    clone = tensor.detach().clone()
    return nn.Parameter(clone, requires_grad=False) if isinstance(tensor, nn.Parameter) else clone


def _bake_site(site: Operation, plain: dict[nn.Module, Operation]) -> None:
    graph, twin, source = site.graph, site.quantizer, site.inputs[0]
    assert twin is not None
    if not twin.enabled:
        graph.remove(site)
    elif isinstance(twin, TrainableBias):
        sources = tuple(plain[own].quantizer for own in twin.sources if own is not None and own in plain)
        graph.replace(site.output, graph._quantize(source, twin.baked(sources if len(sources) == 2 else None)))  # type: ignore[arg-type]
        graph.remove(site)
    elif twin in plain:
        graph._share(site, plain[twin])
    else:
        plain[twin] = site
        arguments = [source.value] if isinstance(twin, TrainableWeight) else []
        graph._set_quantizer(site, twin.baked(*arguments))  # type: ignore[operator]


def _merge_with_twin(site: Operation) -> None:
    """A weight that several layers read is quantized once."""
    first = next(op for op in site.inputs[0].consumers if op.quantizer is site.quantizer)
    if first != site:
        site.graph.replace(site.output, first.output)
        site.graph.remove(site)
