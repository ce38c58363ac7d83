"""Replacing in-place operators by pure ones, where that is plainly the same.

PyTorch's functionalization covers the rest, but costs a second trace.
"""

import torch
from torch import fx

from fxq._support import internals
from fxq._support.internals import OpOverload
from fxq.errors import FxqError
from fxq.ir import operators, schema, storage

# These return their input in eval mode, though their schemas do not say so.
_HIDDEN_ALIASES = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "type_as", "pad", "einsum")


def make_pure(module: fx.GraphModule) -> bool:
    """Returns False, leaving the module unusable, if a write might be seen through another name."""
    for inner in storage.graph_modules(module):
        for node in inner.graph.nodes:
            if node.target is torch.ops.aten.embedding_renorm_.default:
                _renorm_a_copy(node)
            if isinstance(node.target, OpOverload) and internals.schema_of(node.target).is_mutable:
                pure = _pure_overload(node.target)
                if pure is None or not _write_is_private(node):
                    return False
                node.target = pure
    return True


def _renorm_a_copy(write: fx.Node) -> None:
    """`max_norm` writes to a table through a detached alias. What reads the table afterwards reads the result."""
    pure, table = torch.ops.aten.embedding_renorm.default, write.all_input_nodes[0]
    while table.target is torch.ops.aten.detach.default:
        table = table.all_input_nodes[0]
    if table.op == "get_attr" or table.target is pure:
        write.target, write.args = pure, (table, *write.args[1:])
        table.replace_all_uses_with(write, lambda user: user > write)


def _pure_overload(target: OpOverload) -> OpOverload | None:
    def arguments(overload: OpOverload) -> list[tuple[str, str]]:
        return [(parameter.name, str(parameter.type)) for parameter in schema.parameters(overload)]

    name = operators.type_name(target)
    if not name.endswith("_") or name == "copy_":
        return None
    try:
        return next((pure for pure in operators.overloads(name[:-1]) if arguments(pure) == arguments(target)), None)
    except FxqError:
        return None


def _write_is_private(write: fx.Node) -> bool:
    """Whether nothing but `write` itself can see the written tensor afterwards."""
    # An in-place operator keeps its first input's type, where the pure one would promote it.
    dtype = write.meta["type"].dtype
    operands = write.all_input_nodes
    if write.target is torch.ops.aten.index_put_.default:
        operands = [node for node in operands if node not in write.args[1]]  # type: ignore[operator]
    if any(getattr(node.meta["type"], "dtype", dtype) != dtype for node in operands):
        return False
    reader, written = write, write.args[0]
    while isinstance(written, fx.Node) and written.op == "call_function":
        others = [user for user in written.users if user is not reader and "sym_size" not in str(user.target)]
        if any(user > write or _may_alias(user) for user in others):
            return False
        if not _may_alias(written):
            return True
        reader, written = written, written.args[0]
    return False


def _may_alias(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return True
    return internals.may_return_view(node.target) or operators.type_name(node.target) in _HIDDEN_ALIASES
