"""A recurrent cell is two linear layers, and arithmetic on their gates."""

from fxq.ir.layers import is_weight
from fxq.ir.views import Operation, Variable
from fxq.rewrite.pattern import Pattern, Rule, call
from fxq.rewrite.weights import add_layer


def _projections(cell: Operation, hidden: Variable) -> tuple[Variable, Variable]:
    return (
        add_layer(cell, "linear", cell["input"], cell["w_ih"], cell["b_ih"]),
        add_layer(cell, "linear", hidden, cell["w_hh"], cell["b_hh"]),
    )


def _gates(cell: Operation, stacked: Variable) -> list[Variable]:
    rows, width = cell["w_hh"].shape
    return [call("slice", stacked, -1, start, start + width) for start in range(0, rows, width)]


def _plain(cell: Operation) -> Variable:
    return call("tanh" if cell.type == "rnn_tanh_cell" else "relu", call("add", *_projections(cell, cell["hx"])))


def _lstm(cell: Operation) -> list[Variable]:
    hidden, memory = cell["hx"]
    admit, keep, candidate, emit = _gates(cell, call("add", *_projections(cell, hidden)))
    kept = call("mul", call("sigmoid", keep), memory)
    memory = call("add", kept, call("mul", call("sigmoid", admit), call("tanh", candidate)))
    return [call("mul", call("sigmoid", emit), call("tanh", memory)), memory]


def _gru(cell: Operation) -> Variable:
    hidden = cell["hx"]
    resets, updates, (fresh, recalled) = zip(*(_gates(cell, part) for part in _projections(cell, hidden)), strict=True)
    reset, update = (call("sigmoid", call("add", *halves)) for halves in (resets, updates))
    candidate = call("tanh", call("add", fresh, call("mul", reset, recalled)))
    return call("add", candidate, call("mul", update, call("sub", hidden, candidate)))


def _has_weights(cell: Operation) -> bool:
    return is_weight(cell["w_ih"]) and is_weight(cell["w_hh"])


RULES = tuple(
    Rule("recurrent_cell", Pattern(types, name="cell", where=_has_weights), rewrite)
    for types, rewrite in ((("rnn_tanh_cell", "rnn_relu_cell"), _plain), ("lstm_cell", _lstm), ("gru_cell", _gru))
)
