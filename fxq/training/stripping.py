"""From the module that trains back to a plain model of the user's, as a file or a converted model needs it."""

from collections.abc import Container

from torch import nn

from fxq._support import internals
from fxq._support.distributed import whole
from fxq.capture.adapters import merged, merged_path
from fxq.capture.shallow import shallow_copy
from fxq.capture.tracing import module_types
from fxq.ir import storage
from fxq.ir.graph import Graph
from fxq.modules.intercepting import uninstall
from fxq.training.norms import release


def stripped(model: nn.Module, hooks: Container[object]) -> nn.Module:
    """A copy with whole tensors and merged adapters, and without quantizers or these `hooks`."""
    sharded = (tensor for tensor in model.parameters() if hasattr(tensor, "full_tensor"))
    copied = shallow_copy(model, {id(tensor): nn.Parameter(whole(tensor).detach()) for tensor in sharded})
    internals.remove_hooks(copied, hooks.__contains__)
    for module in copied.modules():
        internals.unshard(module)
        uninstall(module)
        release(module)
    return merged(copied)


def take_paths(graph: Graph, adapted: nn.Module, bare: nn.Module) -> None:
    """Name the modules and tensors of `adapted`'s graph as `bare`, its merged copy, does."""
    plan = graph.plan
    for op in graph.operations.values():
        op._origin["module"] = merged_path(adapted, op.module)
    for node in graph.module.graph.find_nodes(op="get_attr"):
        if (path := merged_path(adapted, old := str(node.target))) != old:
            value = storage.get(graph.module, old)
            storage.drop(graph.module, old)
            node.target = storage.free_path(graph.module, path)
            storage.put(graph.module, node.target, value)
    graph.name, graph._module_types = type(bare).__name__, module_types(bare)
    graph._changed()
    graph._adopt(plan)
