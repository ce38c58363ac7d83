"""Attention as two products and a softmax, for runtimes that have integer kernels for those."""

import torch

from fxq.ir.layers import layer_of
from fxq.ir.views import Operation, Variable
from fxq.planning.masks import MASKED
from fxq.rewrite.pattern import Pattern, Rule, call


def _in_parts(op: Operation) -> Variable:
    """A query that may attend to nothing takes a mean of the values, where PyTorch gives zeros."""
    query, key, value, mask = (op[name] for name in ("query", "key", "value", "attn_mask"))
    if op["enable_gqa"]:
        key, value = (_repeated(heads, query.shape[-3]) for heads in (key, value))
    factor = query.shape[-1] ** -0.5 if op["scale"] is None else op["scale"]
    scores = call("matmul", _scaled(query, factor), call("transpose", key, -2, -1))
    if op["is_causal"]:
        mask = call("le", _positions(key), call("unsqueeze", _positions(query), 1))
    if mask and mask.dtype == torch.bool:
        scores = call("where", mask, scores, torch.tensor(MASKED))
    elif mask:
        scores = call("add", scores, call("clamp", mask, min=MASKED))
    return call("matmul", call("softmax", scores, -1), value)


def _scaled(query: Variable, factor: float) -> Variable:
    """In the layer that writes it, if nothing else reads that."""
    source = query
    while source.sole_consumer and (op := source.producer) and op.type in ("permute", "reshape", "transpose"):
        source = op.inputs[0]
    layer = layer_of(source.producer) if source.sole_consumer and len(query.uses) == 1 else None
    stored = [tensor for tensor in (layer.weight, layer.bias) if tensor] if layer else []
    if not stored or not all(tensor.is_parameter and tensor.sole_consumer for tensor in stored):
        return call("mul", query, torch.tensor(factor))
    query.graph._assign({tensor: tensor.value * factor for tensor in stored})
    return query


def _positions(rows: Variable) -> Variable:
    length = call("sym_size", rows, len(rows.shape) - 2)
    return call("arange", length, device=rows.graph.device)


def _repeated(heads: Variable, count: int) -> Variable:
    present = heads.shape[-3]
    return heads if present == count else call("index_select", heads, -3, torch.arange(count) // (count // present))


def _is_plain(op: Operation) -> bool:
    return not op["dropout_p"] and not (op["is_causal"] and op["attn_mask"])


IN_PARTS = Rule("attention", Pattern("scaled_dot_product_attention", name="op", where=_is_plain), _in_parts)
