"""Finding attention over a cache, where ONNX Runtime's GroupQueryAttention computes exactly that."""

import functools
from typing import NamedTuple

import torch

from fxq.generative.caches import PAST, PRESENT
from fxq.generative.rotary import rotation_of
from fxq.generative.states import is_state
from fxq.generative.trials import sources_of, value_for
from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Owner, Variable
from fxq.rewrite.engine import normalize
from fxq.rewrite.pattern import Pattern, Rule, call

_NO_WINDOW = -1
_BARRED = -1e4  # a score with this added has no share in a softmax
_WIDTH_STEP, _ROTARY_WIDTH_STEP = 8, 16  # what the kernel's heads, and the channels that it turns, are multiples of


class _Attention(NamedTuple):
    query: Variable
    keys: Operation  # joins the past and the new ones
    values: Operation
    scale: float
    cap: float
    window: int


def with_fused_attention(graph: Graph, context: int) -> Graph:
    """`context` is the most positions that the model takes.

    The kernel takes no mask, only a count, and keeps the real tokens of a row at the start of its cache. So new tokens
    are sorted, with their padding last. Other operators expect a cache laid out like the mask: if any would still read
    it, nothing is fused.
    """
    normalize(fused := graph._fork(), rules=[_rule(context)])
    ends = (*fused.inputs.items(), *fused.outputs.items())
    cached = [variable for name, variable in ends if name.startswith((PAST, PRESENT)) and not is_state(name)]
    if not all(_ignores_layout(op, variable) for variable in cached for op in variable.consumers):
        return graph
    order, mask, _ = _padding_last(fused).outputs
    fused.replace(fused.inputs["attention_mask"], mask)
    for name in ("input_ids", "position_ids"):
        if name in fused.inputs and fused.inputs[name].consumers:
            fused.insert_after(fused.inputs[name], "gather", [1, order])
    return fused


def _ignores_layout(reader: Operation, cache: Variable) -> bool:
    is_fused = reader.type == "fxq.cached_attention" and cache.producer is None
    return is_fused or (reader.type == "sym_size" and reader["dim"] == 0)


def _padding_last(graph: Owner) -> Operation:
    """Layers share it."""
    tokens, mask = graph.inputs["input_ids"], graph.inputs["attention_mask"]
    found = (op for op in mask.consumers if op.type == "fxq.padding_last")
    return next(found, None) or graph.add_operation("fxq.padding_last", [tokens, mask])


def _rule(context: int) -> Rule:
    window_of = functools.cache(functools.partial(_window, context=context))

    def found(product: Operation, softmax: Operation) -> _Attention | str:
        masking = softmax["self"].producer
        if not (masking and masking.type == "add" and len(masking.inputs) == 2 and softmax["dim"] in (-1, 3)):
            return "its scores have no mask"
        scores, mask = sorted(masking.inputs, key=lambda operand: "weights" not in sources_of(operand))
        scores, outer = _without_factors(scores)
        cap = 0.0
        if (tanh := scores.producer) and tanh.type == "tanh":
            (scores, inner), cap = _without_factors(tanh["self"]), outer
            outer *= inner
        first = scores.producer
        if not (first and first.type == "matmul" and (turn := first["other"].producer) and _swaps(turn, 2, 3)):
            return "its scores are not a product of queries and keys"
        keys, values = _joining(turn["self"]), _joining(product["other"])
        if not (keys and values) or keys.output.shape != values.output.shape or keys.output.shape[3] % _WIDTH_STEP:
            return "its keys and values are not a cache's, or have a width that the kernel lacks"
        if (window := window_of(_unsliced(mask))) is None:
            return "its mask is not causal, or holds a bias"
        return _Attention(first["self"], keys, values, outer, cap, window)

    def check(product: Operation, softmax: Operation) -> str | None:
        return outcome if isinstance(outcome := found(product, softmax), str) else None

    def rewrite(product: Operation, softmax: Operation) -> Variable:
        attention = found(product, softmax)
        assert not isinstance(attention, str)
        result, heads = _fuse(attention, context), [product.output.shape[1], product.output.shape[3]]
        turn = product.output.sole_consumer
        joining = turn.output.sole_consumer if turn and _swaps(turn, 1, 2) else None
        if joining and joining.type == "reshape" and joining.output.shape == result.shape:
            product.graph.replace(joining.output, result)
        return call("transpose", call("unflatten", result, 2, heads), 1, 2)

    return Rule(
        "cached_attention", Pattern("matmul", Pattern("softmax", name="softmax"), name="product"), rewrite, check
    )


def _fuse(found: _Attention, context: int) -> Variable:
    graph, (past_keys, keys), (past_values, values) = found.query.graph, found.keys.inputs, found.values.inputs
    query, tables, interleaved = found.query, [None, None], False
    first, second = rotation_of(query, context), rotation_of(keys, context)
    if first and second and first[1:] == second[1:] and not 2 * first.rates.value.numel() % _ROTARY_WIDTH_STEP:
        query, keys, interleaved = first.source, second.source, first.interleaved
        tables = _tables(first.rates, context, first.amplitude)  # type: ignore[assignment]
    operands = [
        *map(_joined_heads, (query, keys, values)),
        past_keys,
        past_values,
        graph.inputs["attention_mask"],
        _padding_last(graph).outputs[2],
        *tables,
    ]
    settings = {"scale": found.scale, "cap": found.cap, "window": found.window, "interleaved": interleaved}
    result, *present = graph.add_operation("fxq.cached_attention", operands, **settings).outputs
    for old, new in zip((found.keys, found.values), present, strict=True):
        if old.output.is_output:  # later layers may share these keys and values, and then join them once more
            graph._replace_output(old.output, new)
    return result


def _tables(rates: Variable, context: int, amplitude: float) -> list[Variable]:
    """Layers share theirs."""
    alike = (op for op in rates.consumers if op.type == "fxq.rotary_tables" and op["amplitude"] == amplitude)
    return (next(alike, None) or rates.graph.add_operation("fxq.rotary_tables", [rates, context, amplitude])).outputs


def _joined_heads(heads: Variable) -> Variable:
    """From [batch, heads, length, width]. Mostly the model has just split them."""
    if (turn := heads.producer) and _swaps(turn, 1, 2):
        split, wanted = turn["self"].producer, (heads.shape[0], heads.shape[2], heads.shape[1] * heads.shape[3])
        return (
            split["self"]
            if split and split.type == "reshape" and split["self"].shape == wanted
            else call("flatten", turn["self"], 2)
        )
    return call("flatten", call("transpose", heads, 1, 2), 2)


def _swaps(op: Operation, *axes: int) -> bool:
    return op.type == "transpose" and len(op.output.shape) == 4 and {op["dim0"] % 4, op["dim1"] % 4} == set(axes)


def _without_factors(variable: Variable) -> tuple[Variable, float]:
    factor = 1.0
    while (op := variable.producer) and op.type in ("mul", "div") and not op.attrs.get("rounding_mode"):
        number = op["other"]
        if isinstance(number, Variable) and not (number.is_constant and number.value.numel() == 1):
            break
        number = float(number.value if isinstance(number, Variable) else number)
        variable, factor = op["self"], factor * number if op.type == "mul" else factor / number
    return variable, factor


def _joining(variable: Variable) -> Operation | None:
    """The concatenation of the past and the new, before each head is repeated for the queries of its group."""
    op, way = variable.producer, []
    while op and op.type in ("reshape", "expand", "unsqueeze"):
        way.append(op)
        op = op["self"].producer
    is_grouped = [step.type for step in way] == ["reshape", "expand", "unsqueeze"] and way[-1]["dim"] == 2
    if not (op and op.type == "cat" and len(op.inputs) == 2 and op["dim"] % 4 == 2 and (is_grouped or not way)):
        return None
    past = op.inputs[0]
    is_present = op.output.is_output or any(reader.type == "fxq.cached_attention" for reader in past.consumers)
    return op if past.producer is None and past.name.startswith(PAST) and is_present else None


def _unsliced(mask: Variable) -> Variable:
    """Some models cut it to the number of keys, which it has anyway."""
    while (op := mask.producer) and op.type == "slice" and op["self"].shape == mask.shape:
        mask = op["self"]
    return mask


def _window(mask: Variable, context: int) -> int | None:
    """How many positions a token sees, itself included. None unless the mask is just that, and the padding's."""
    if "attention_mask" not in mask.graph.inputs or not sources_of(mask) <= {"attention_mask", "position_ids"}:
        return None
    seen = int((value_for(mask, context - 1, 1) == 0).all(1).sum())
    for past, length in ((0, 4), (max(0, min(seen, context - 4) - 2), 4), (context - 4, 4)):
        distances = torch.arange(past, past + length)[:, None] - torch.arange(past + length)
        values = value_for(mask, past, length)
        if not torch.where((distances >= 0) & (distances < seen), values == 0, values <= _BARRED).all():
            return None
    return _NO_WINDOW if seen == context else seen
