"""Every kernel of every back end, in each of its schemes: planned, written, opened and compared."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from fxq.api.targets import BACKENDS
from fxq.onnx.backend import OnnxBackend
from fxq.planning.schemes import name_of
from tests.backends import rules
from tests.support import Lambda, mlp, noise, sqnr

# The others take only language models, and have tests of their own.
WITH_GRAPHS = {name: backend for name, backend in BACKENDS.items() if backend._holds_graph}
UNRESTRICTED = ["w8a8", "w4a8", "w4a4", "w8a16", "w8a8-dynamic", "w8", "w4", "fp8", "fp8-e5m2"]


def around(function, **members):
    """`function(model, x)` between two convolutions."""
    model = Lambda(lambda m, x: m.b(function(m, m.a(x))), a=nn.Conv2d(16, 16, 1), b=nn.Conv2d(16, 16, 1), **members)
    return model, noise(2, 16, 4, 4)


def unary(function):
    return lambda: around(lambda m, x: function(x))


def binary(function):
    return lambda: around(lambda m, x: function(x, m.c(x)), c=nn.Conv2d(16, 16, 1))


def layer(make):
    return lambda: around(lambda m, x: m.d(m.c(x).relu()), c=make(), d=nn.Conv2d(16, 16, 1))


def flat(function):
    return unary(lambda x: function(x.flatten(2)).unsqueeze(-1))


def decision(compare):
    """Zero where a tie may flip."""
    return binary(lambda x, y: x + (x - y) * compare(x, y))


def extreme(find):
    return unary(lambda x: x + (x[:, :1] - x[:, 1:2]) * find(x[:, :2], 1, keepdim=True))


def linear():
    return mlp(64, 64, 64, 16), noise(8, 64)


def matrix():
    return around(lambda m, x: (m.matrix @ x.flatten(2)).unsqueeze(-1), matrix=nn.Parameter(torch.randn(16, 16) / 4))


def patches():
    return nn.Sequential(nn.Conv2d(3, 16, 2, 2), nn.Flatten(2), nn.LayerNorm(4), nn.Linear(4, 8)), noise(2, 3, 4, 4)


def attention():
    def attend(m, x):
        return m.out(F.scaled_dot_product_attention(m.q(x), m.k(x), m.v(x)))

    return Lambda(attend, **{name: nn.Linear(32, 32) for name in ("q", "k", "v", "out")}), noise(2, 2, 6, 32)


def lookup(indices=lambda x: x, then=lambda x: x):
    model = Lambda(lambda m, x: m.head(then(m.table(indices(x)))), table=nn.Embedding(32, 32), head=nn.Linear(32, 8))
    return model, [torch.randint(30, (2, 12)) for _ in range(4)]


def residual():
    return around(lambda m, x: (m.d(m.c(x).relu()) + x).relu(), c=nn.Conv2d(16, 16, 1), d=nn.Conv2d(16, 16, 1))


ORDER = torch.tensor([2, 0, 3, 1])
conv, transposed = layer(lambda: nn.Conv2d(16, 16, 3, padding=1)), layer(lambda: nn.ConvTranspose2d(16, 16, 3))
OPERATORS = {
    **{name: unary(getattr(F, name)) for name in ("elu", "gelu", "hardsigmoid", "hardswish", "leaky_relu")},
    **{name: unary(getattr(torch, name)) for name in ("abs", "cos", "exp", "neg", "sigmoid", "sin", "tanh")},
    **{name: binary(getattr(torch, name)) for name in ("add", "matmul", "maximum", "minimum", "mul", "sub")},
    **{name: decision(getattr(operator, name)) for name in ("eq", "ge", "gt", "le", "lt", "ne")},
    **{name: extreme(getattr(torch, name)) for name in ("argmax", "argmin")},
    **{name: unary(lambda x, name=name: getattr(x, name)(3, keepdim=True)) for name in ("amax", "mean", "sum")},
    **{name: unary(lambda x, name=name: getattr(x, name)(-1)) for name in ("log_softmax", "softmax")},
    "adaptive_avg_pool1d": flat(lambda x: F.adaptive_avg_pool1d(x, 1)),
    "adaptive_avg_pool2d": unary(lambda x: F.adaptive_avg_pool2d(x, 1)),
    "avg_pool1d": flat(lambda x: F.avg_pool1d(x, 3)),
    "avg_pool2d": unary(lambda x: F.avg_pool2d(x, 3, 1)),
    "cat": binary(lambda x, y: torch.cat([x, y], 2)),
    "div": binary(lambda x, y: x / (y.abs() + 1)),
    "expand": unary(lambda x: x[:, :, :1].expand(-1, -1, 3, -1)),
    "expand_as": unary(lambda x: x[:, :, :1].expand_as(x)),
    "gather": unary(lambda x: x.gather(3, ORDER.expand(x.shape))),
    "index_select": unary(lambda x: x.index_select(3, ORDER)),
    "layer_norm": lambda: around(lambda m, x: m.norm(x), norm=nn.LayerNorm(4)),
    "relu": unary(lambda x: x + x.relu()),
    "repeat": unary(lambda x: x.repeat(1, 1, 2, 1)),
    "sqrt": unary(lambda x: (x.abs() + 1).sqrt()),
    "to": lambda: (Lambda(lambda m, x: m.a(x.float()), a=nn.Linear(12, 8)), lookup()[1]),
    "upsample_bilinear2d": unary(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    "where": unary(lambda x: torch.where(ORDER > 1, x, x.mT)),
}
WITHOUT_WEIGHTS = {
    **{f"integer {name}": build for name, build in OPERATORS.items()},
    "QLinearAdd": OPERATORS["add"],
    "QLinearAveragePool": OPERATORS["avg_pool2d"],
    "QLinearConcat": OPERATORS["cat"],
    "QLinearGlobalAveragePool": OPERATORS["adaptive_avg_pool2d"],
    "QLinearLeakyRelu": OPERATORS["leaky_relu"],
    "QLinearMul": OPERATORS["mul"],
    "QLinearSigmoid": OPERATORS["sigmoid"],
    "fused attention": attention,
    "indices": lambda: lookup(indices=lambda x: x + 1),
    "int8 addition": OPERATORS["add"],
    **{f"qs8 {name}": OPERATORS[name] for name in ("add", "cat", "mul", "sub")},
    "qs8 mean": OPERATORS["adaptive_avg_pool2d"],
}
FOR_WEIGHTS_ALONE = {
    "MatMulNBits": linear,
    "embedding_byte": lookup,
    "packed convolution": conv,
    "packed lookup": lookup,
    "packed product": linear,
}
CASES = {
    **WITHOUT_WEIGHTS,
    **FOR_WEIGHTS_ALONE,
    **dict.fromkeys(("QLinearConv", "int8 convolution", "int8 convolution to floats", "integer conv layer"), conv),
    **dict.fromkeys(("int8 product", "integer MatMul", "integer linear layer"), linear),
    "float": unary(F.softplus),
    "integer MatMul of patches": patches,
    "integer conv with residual": residual,
    "integer conv_transpose layer": transposed,
    "integer lookup": lookup,
    "integer matmul layer": matrix,
    "lookup": lambda: lookup(then=F.softplus),
    **dict.fromkeys(("qd8 convolution", "qd8 pointwise convolution", "qs8 convolution"), conv),
    **dict.fromkeys(("qd8 linear", "qd8 linear in blocks", "qs8 linear"), linear),
    "qs8 deconvolution": transposed,
    "qs8 grouped deconvolution": layer(lambda: nn.ConvTranspose2d(16, 16, 3, groups=2)),
}
DYNAMIC = ("int8 convolution to floats", "int8 product", "integer MatMul", "integer linear layer")


def schemes_of(backend, kernel):
    """Those that it takes. For a kernel without weights, one for each format of activations."""
    schemes = {name: backend._scheme(name) for name in backend._scheme_names() or UNRESTRICTED}
    if kernel.name == "float":
        return list(schemes)
    if kernel.name in FOR_WEIGHTS_ALONE:
        return [name for name, scheme in schemes.items() if not scheme.activations]
    if kernel.schemes:
        return list(map(name_of, kernel.schemes))
    taken = {
        name: scheme.activations
        for name, scheme in schemes.items()
        if scheme.activations and (kernel.name in DYNAMIC or not scheme.dynamic)
        if kernel.name == "indices" or kernel._takes(scheme.activations)
    }
    widest = {format: max(name for name in taken if taken[name] == format) for format in taken.values()}
    return list(widest.values() if kernel.name in WITHOUT_WEIGHTS else taken)


KNOWN_SHORTFALLS = {
    *((name, f"integer {type}", "w8a8") for name in ("qnn", "qnn-int") for type in ("mean", "sum")),
    *(("qnn", "float", scheme) for scheme in BACKENDS["qnn"].target.schemes),  # these two have a softplus in float16
    *(("qnn", "lookup", scheme) for scheme in ("w4a16", "w8a16")),
}
SHORT = [pytest.mark.exhaustive, pytest.mark.xfail(reason="Qualcomm's simulator is 3 to 7 dB below the simulation")]
MATRIX = [
    pytest.param(*(case := (name, kernel.name, scheme)), marks=SHORT if case in KNOWN_SHORTFALLS else ())
    for name, backend in WITH_GRAPHS.items()
    for kernel in backend.kernels
    for scheme in schemes_of(backend, kernel)
    if scheme == "w8a8" or not name.startswith("onnxruntime-")  # which differ only in their limit on 8 bits
]


def floor(scheme):
    """In dB, for three or four layers. A bit is worth 6."""
    return {"w4a4": 6, "fp8": 17, "fp8-e5m2": 11}.get(scheme, 12 if scheme.startswith("w4") else 23)


def test_every_kernel_has_a_case_and_a_scheme():
    for backend in WITH_GRAPHS.values():
        assert not [k.name for k in backend.kernels if k.name not in CASES or not schemes_of(backend, k)], backend.name


@pytest.mark.filterwarnings("ignore::fxq.AccuracyWarning", "error::fxq.errors.NotRunWarning")
@pytest.mark.parametrize(("target", "kernel", "scheme"), MATRIX)
@pytest.mark.sampled(48)
@torch.no_grad()
def test_the_runtime_computes_what_was_planned(target, kernel, scheme, path):
    (model, batches), backend = CASES[kernel](), BACKENDS[target]
    quantized = fxq.quantize(model, batches, target=target, scheme=scheme, effort="fast")
    if kernel == "lookup":  # it gives floats, where the rows have no quantizer
        quantized.graph.remove(quantized.graph.operations["table_embedding"].output.sole_consumer)
    is_plain = kernel in ("float", "indices")
    assert (None if is_plain else kernel) in {choice.kernel for choice in quantized.graph.plan.values()}

    quantized.export(path)
    if isinstance(backend, OnnxBackend):
        rules.check(target, path)
    run = backend.open(path)
    computing = backend.checking_session(path) if target == "onnxruntime-vnni" else run  # this CPU may lack VNNI
    wanted, simulated, actual = (
        torch.cat([call(x) for x in batches]) for call in (model, quantized, lambda x: computing([x])[0])
    )
    exact_db = getattr(run, "exact_db", 45)  # beyond this, the runtime's own arithmetic decides
    assert sqnr(wanted, actual) > max(floor(scheme), min(sqnr(wanted, simulated), exact_db) - 3)
    if target.startswith("onnxruntime"):  # a float kernel gives the same numbers, so only a count shows one
        planned = {choice.operations for choice in quantized.graph.plan.values() if choice.kernel}
        assert sum(run.kernels()[0].values()) >= len(planned), run.kernels()
    if target == "executorch":
        assert not {"convolution", "linear", "addmm", "mm"} & run.description.portable.keys()
        assert kernel == "float" or not run.kernels()[1]


@pytest.mark.parametrize("scheme", ["w8a8", "w8a8-dynamic"])
@pytest.mark.parametrize("shape", [(8, 64), (8, 5, 64)], ids=str)
@pytest.mark.sampled(2)
def test_an_addition_does_not_turn_an_integer_product_into_a_float_gemm(scheme, shape, path):
    model = Lambda(lambda m, x: x + m.b(m.a(x).relu()), a=nn.Linear(64, 64), b=nn.Linear(64, 64, bias=False))
    quantized = fxq.quantize(model, noise(*shape), scheme=scheme, effort="fast")
    quantized.export(path, sizes={"batch": 8}, check=False)
    integer, floating = BACKENDS["onnxruntime"].open(path).kernels()
    assert sum(integer.values()) == 2 and not floating and "MatMulNBits" not in integer
