"""Weights that hide in other operators are found, stored as integers, and trained."""

import math

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import fxq
from fxq.ir.layers import all_layers
from tests.support import kernels, run, sqnr, types_of


class Net(nn.Module):
    """`function(self, *inputs)` of one tuple. A tuple among the members is the shape of a parameter."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(torch.randn(member) / 4) if isinstance(member, tuple) else member)
        self.eval()

    def forward(self, inputs):
        return self.function(self, *inputs)


def floats(*shapes):
    return lambda size: tuple(torch.randn(size, *shape) for shape in shapes)


def matrix_of_ids(size):
    ids = torch.randint(12, (size, size + 2))
    ids[0] = 3  # where that is the padding, an empty bag
    return ids, torch.rand(ids.shape)


def ragged_ids(size):
    lengths = torch.tensor([2, 0, *range(1, size + 2), 0])
    ids = torch.randint(12, (int(lengths.sum()),))
    ids[:2] = 3
    return ids, F.pad(lengths.cumsum(0), (1, 0)), torch.rand(ids.shape)


def routed(size):
    return torch.randn(size, 6, 16), torch.randint(4, (size,))


def cell(kind, function, *shapes, **options):
    return lambda: (Net(function, cell=kind(8, 16, **options)), floats(*shapes))


def bag(function, inputs, **options):
    return lambda: (Net(function, bag=nn.EmbeddingBag(12, 16, **options)), inputs)


def product(function, weight, *shapes):
    return lambda: (Net(function, w=weight), floats(*shapes))


def einsum(equation, weight, *shapes):
    return product(lambda m, x, *rest: torch.einsum(equation, x, m.w, *rest), weight, *shapes)


def experts(function):
    return lambda: (Net(function, w=(4, 16, 8)), routed)


def bounded(function):
    return lambda: (Net(function, table=nn.Embedding(12, 16, max_norm=4.0)), matrix_of_ids)


def by_rows(m, ids, weights):
    return m.bag(ids, per_sample_weights=weights if m.bag.mode == "sum" else None)


def by_offsets(m, ids, offsets, weights):
    return m.bag(ids, offsets if m.bag.include_last_offset else offsets[:-1], weights if m.bag.mode == "sum" else None)


def unrolled(m, x):
    state = None
    for step in F.dropout(x, 1e-6, m.training).unbind(1):
        state = m.cell(step, state)
    return state


CASES = {
    "lstm": cell(nn.LSTMCell, lambda m, x, h, c: m.cell(x, (h, c)), [8], [16], [16]),
    "lstm unrolled": cell(nn.LSTMCell, unrolled, [3, 8], bias=False),
    "gru": cell(nn.GRUCell, lambda m, x, h: m.cell(F.dropout(x, 1e-6, m.training), h), [8], [16]),
    "gru unbatched": cell(nn.GRUCell, lambda m, x, h: m.cell(x[0], h[0]), [8], [16], bias=False),
    "rnn": cell(nn.RNNCell, unrolled, [2, 8]),
    "rnn relu": cell(nn.RNNCell, lambda m, x, h: m.cell(x, h), [8], [16], nonlinearity="relu"),
    "bag mean": bag(by_rows, matrix_of_ids),
    "bag weighted": bag(by_rows, matrix_of_ids, mode="sum", padding_idx=3, include_last_offset=True),
    "bag max": bag(by_rows, matrix_of_ids, mode="max", padding_idx=3),
    "bag bounded": bag(by_rows, matrix_of_ids, max_norm=4.0),
    "ragged mean": bag(by_offsets, ragged_ids, padding_idx=-9),
    "ragged weighted": bag(by_offsets, ragged_ids, mode="sum", include_last_offset=True),
    "ragged max": bag(by_offsets, ragged_ids, mode="max", padding_idx=3),
    "ragged int32": bag(lambda m, ids, offsets, _: m.bag(ids.int(), offsets[:-1].int()), ragged_ids),
    "bounded": bounded(lambda m, ids, weights: m.table(ids) * weights[..., None]),
    "bounded twice": bounded(lambda m, ids, weights: m.table(ids) + m.table(11 - ids) * weights[..., None]),
    "einsum split": einsum("btd,dhk->bthk", (16, 4, 8), [6, 16]),
    "einsum left": product(lambda m, x: torch.einsum("hkd,bkth->dbt", m.w, x), (4, 8, 16), [8, 6, 4]),
    "einsum heads": einsum("bthd,hdk->bthk", (4, 16, 8), [6, 4, 16]),
    "einsum ellipsis": einsum("... d, kd -> ... k", (8, 16), [3, 6, 16]),
    "einsum implicit": einsum("...d,da", (16, 8), [6, 16]),
    "einsum broadcast": einsum("...td,...dk->...tk", (1, 4, 16, 8), [4, 6, 16]),
    "einsum summed": einsum("btd,edk->bk", (4, 16, 8), [6, 16]),
    "einsum scores": einsum("bhd,hd->bh", (4, 16), [4, 16]),
    "einsum gated": einsum("bd,edk,be->bk", (4, 16, 8), [16], [4]),
    "baddbmm": product(lambda m, x: x[0, 0].baddbmm(x.transpose(0, 1), m.w, beta=2, alpha=3), (4, 16, 16), [4, 16]),
    "baddbmm left": product(lambda m, x: torch.ones(1).baddbmm(m.w, x.movedim(0, 2), beta=0), (4, 8, 16), [4, 16]),
    "bmm expanded": product(lambda m, x: x.bmm(m.w.expand(x.shape[0], -1, -1)), (16, 8), [6, 16]),
    "addbmm": product(lambda m, x: torch.addbmm(torch.ones(8), x.transpose(0, 1), m.w), (4, 16, 8), [4, 16]),
    "tensordot": product(lambda m, x: torch.tensordot(x, m.w, ([1, 2], [2, 0])), (16, 8, 6), [6, 16]),
    "bilinear": lambda: (Net(lambda m, x, y: m.a(x, y), a=nn.Bilinear(16, 6, 8)), floats([3, 16], [3, 6])),
    "experts": experts(lambda m, x, route: x.bmm(m.w[route - 2])),
    "experts selected": experts(lambda m, x, route: x @ m.w.index_select(0, route)),
    "experts top two": experts(lambda m, x, route: x[:, None] @ m.w[torch.stack([route, 3 - route], 1)]),
    "experts inner axis": experts(lambda m, x, route: m.w[:, route] * x[:, 0, :8]),
    "experts two axes": experts(lambda m, x, route: m.w[route, route + 5] * x[:, 0, :8]),
    "experts one for all": experts(lambda m, x, route: x @ m.w[route[0]]),
    "experts fixed": experts(lambda m, x, route: sum((x @ m.w[index]).relu() for index in range(4))),
}
EXPORTED = ["lstm", "bag mean", "ragged max", "ragged weighted", "bounded", "einsum left", "einsum heads", "experts"]
TRAINED = ["gru", "ragged mean", "bounded twice", "einsum split", "baddbmm", "experts"]


def matrices(module):
    return sum(parameter.numel() for parameter in module.parameters() if parameter.dim() >= 2)


@pytest.mark.parametrize("name", CASES)
def test_every_weight_becomes_a_layer_and_results_stay_at_other_sizes(name):
    if name == "experts one for all" and torch.__version__ < (2, 12):
        pytest.skip("PyTorch 2.11 cannot export an index that has no axes, so fxq refuses the model")
    model, inputs = CASES[name]()
    graph = fxq.trace(model, [inputs(4)])
    fxq.normalize(graph)
    graph.validate()

    weights = {layer.weight for layer in all_layers(graph)}
    assert sum(weight.value.numel() for weight in weights if weight.is_parameter) == matrices(model)
    for batch in (inputs(1), inputs(7)):
        assert sqnr(model(batch), graph(batch)) > 100


@pytest.mark.parametrize("name", EXPORTED)
@pytest.mark.sampled(2)
def test_the_file_stores_them_as_integers(name, path):
    model, inputs = CASES[name]()
    quantized, batch = fxq.quantize(model, [[inputs(16)] for _ in range(8)]), inputs(3)
    quantized.export(path)

    onnx.checker.check_model(path, full_check=True)
    codes = [t for t in onnx.load(path).graph.initializer if t.data_type == t.INT8 and len(t.dims) >= 2]
    assert sum(math.prod(tensor.dims) for tensor in codes) == matrices(model)
    assert sqnr(model(batch), run(path, *batch)) > 25
    assert sqnr(quantized(batch), run(path, *batch)) > 50
    if any(layer.kind == "linear" for layer in all_layers(quantized.graph)):
        assert not kernels(path).keys() & {"Einsum", "FusedMatMul", "Gemm", "MatMul"}


@pytest.mark.parametrize("name", TRAINED)
def test_training_quantizes_them_and_reaches_the_users_parameters(name):
    model, inputs = CASES[name]()
    batches = [[inputs(16)] for _ in range(8)]
    trainable = fxq.prepare_qat(model, batches)
    assert sqnr(trainable(*batches[0]), trainable.eval()(*batches[0])) > 45
    for net in (model, trainable.train()):
        sum(output.square().sum() for output in tree_leaves(net(*batches[0]))).backward()

    assert 25 < sqnr(model(*batches[0]), trainable(*batches[0])) < 70
    for path, parameter in model.named_parameters():
        assert sqnr(parameter.grad, trainable.model.get_parameter(path).grad) > 20


@pytest.mark.parametrize(
    ("function", "type"),
    [
        (lambda m, x, route: torch.einsum("btd,dk->btk", x, m.filters), "einsum"),
        (lambda m, x, route: m.filters[route], "index"),
        (lambda m, x, route: torch.einsum("btd,dd->bt", x, m.w), "einsum"),
        (lambda m, x, route: torch.einsum("btd,kd->btkd", x, m.w), "einsum"),
        (lambda m, x, route: m.w[route, route], "index"),
    ],
)
def test_buffers_diagonals_and_elementwise_products_are_not_layers(function, type):
    graph = fxq.trace(Net(function, w=(16, 16), filters=nn.Buffer(torch.rand(16, 8))), [routed(4)])
    fxq.normalize(graph)
    assert types_of(graph) == [type]


def test_a_bounded_table_that_is_tied_is_a_layer_only_once_no_read_changes_it():
    model, inputs = bounded(lambda m, ids, _: F.linear(m.table(ids), m.table.weight))()
    assert "still too long" in str(fxq.normalize(fxq.trace(model, [inputs(4)])))

    model.table(torch.arange(12))
    fxq.normalize(graph := fxq.trace(model, [batch := inputs(4)]))
    assert len(all_layers(graph)) == 2 and sqnr(model(batch), graph(batch)) > 100
