"""Each operator in a float file against PyTorch: at edge values, with unusual arguments, and at other sizes."""

import inspect
import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from fxq.backends.openvino.session import import_openvino
from tests.export.operator_cases import DYNAMIC_AXES, FAMILIES, inputs
from tests.support import export_float, run

QUICK = ("commonest faults", "activations", "elementwise", "rounding")
SIZES = [(3, 8, 10), (1, 7, 9), (2, 12, 11)]  # the first is traced


def inputs_of(case):
    return [name for name, slot in inspect.signature(case).parameters.items() if slot.default is slot.empty]


def results_of(case, tensors):
    results = case(*(tensors[name] for name in inputs_of(case)))
    results = [results] if isinstance(results, torch.Tensor) else results
    return [torch.view_as_real(result.resolve_conj()) if result.is_complex() else result for result in results]


def source_of(case):
    line = linecache.getline(case.__code__.co_filename, case.__code__.co_firstlineno)
    return f"{line.strip()} {case.__defaults__ or ''}"


class Packed(nn.Module):
    """Many cases as one model, since each export has a fixed cost."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, t):
        return [result for case in self.cases for result in results_of(case, t)]


def mismatches(cases, path, *, dynamic=True, runtime=run, **options):
    names = sorted({name for case in cases for name in inputs_of(case)})
    batches = [{name: tensors[name] for name in names} for tensors in (inputs(*sizes) for sizes in SIZES)]
    axes = {
        f"t_{name}": DYNAMIC_AXES.get(name, [0] * (batches[0][name].shape != batches[1][name].shape)) for name in names
    }
    export_float(Packed(cases), {"t": batches[0]}, path, axes if dynamic else {name: [] for name in axes}, **options)
    found = {}
    for batch in batches if dynamic else batches[:1]:
        actual = iter(runtime(path, batch))
        for case in cases:
            for position, expected in enumerate(results_of(case, batch)):
                try:
                    torch.testing.assert_close(next(actual), expected, rtol=1e-4, atol=5e-5, equal_nan=True)
                except AssertionError as error:
                    found.setdefault(f"{source_of(case)}[{position}]", " ".join(str(error).split()))
    return found


def in_openvino(path, batch):
    compiled = import_openvino().Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    results = compiled({f"t_{name}": tensor.numpy() for name, tensor in batch.items()})
    return [torch.from_numpy(result) for result in results.to_tuple()]


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.exhaustive) for name in FAMILIES]
)
def test_the_file_computes_what_pytorch_does(family, path):
    assert mismatches(FAMILIES[family], path) == {}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_so_does_a_file_of_fixed_sizes(family, path):
    assert mismatches(FAMILIES[family], path, dynamic=False) == {}


def test_openvino_pads_circularly_even_in_an_old_opset(path):
    cases = [lambda image: F.pad(image, (1, 2, 0, 3), "circular")]
    assert mismatches(cases, path, runtime=in_openvino, opset=13) == {}


@pytest.mark.exhaustive
def test_openvino_computes_what_was_corrected(path):
    cases = [*FAMILIES["commonest faults"], lambda image: F.avg_pool2d(image, 3, 2, 1, ceil_mode=True)]
    assert mismatches(cases, path, runtime=in_openvino) == {}


@pytest.mark.exhaustive
def test_openvino_transforms_along_any_axis_and_antialiases(path):
    cases = [
        lambda line: torch.fft.irfft(torch.fft.rfft(line) * 2),
        lambda image: torch.fft.ifft(image, dim=2),
        lambda image: F.interpolate(image, (4, 5), mode="bilinear", antialias=True),
    ]
    assert mismatches(cases, path, runtime=in_openvino) == {}


def test_corrections_reach_into_branches_and_into_other_operators(path):
    cases = [
        lambda x: torch.cond(x[2, 0] > 0, F.logsigmoid, torch.neg, (x,)),
        lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none"),
    ]
    assert mismatches(cases, path) == {}


class Gamma(nn.Module):
    def forward(self, x):
        return x.lgamma()


class GammaInBranch(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.lgamma, torch.neg, (x,))


@pytest.mark.parametrize(("layer", "operator"), [(Gamma, "lgamma"), (GammaInBranch, "cond")])
def test_an_operator_without_translation_is_refused_by_name(layer, operator, path):
    line = layer.forward.__code__.co_firstlineno + 1
    with pytest.raises(fxq.FxqError, match=rf"1 \({operator} at test_operators.py:{line}\).*lgamma.*register_operator"):
        export_float(nn.Sequential(nn.ReLU(), layer(), nn.Tanh()), torch.rand(2, 3), path)
    assert not path.exists()
