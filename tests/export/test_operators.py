"""Each operator in a float file against PyTorch: at edge values, with unusual arguments, and at other sizes."""

import inspect
import linecache

import pytest
import torch
from torch import nn

from tests.export.operator_cases import DYNAMIC_AXES, FAMILIES, inputs
from tests.support import export_float, run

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


def mismatches(cases, path):
    names = sorted({name for case in cases for name in inputs_of(case)})
    feeds = [{name: tensors[name] for name in names} for tensors in (inputs(*sizes) for sizes in SIZES)]
    axes = {f"t_{name}": DYNAMIC_AXES.get(name, [0] * (feeds[0][name].shape != feeds[1][name].shape)) for name in names}
    export_float(Packed(cases), {"t": feeds[0]}, path, axes)
    found = {}
    for feed in feeds:
        actual = iter(run(path, feed))
        for case in cases:
            for position, expected in enumerate(results_of(case, feed)):
                try:
                    torch.testing.assert_close(next(actual), expected, rtol=1e-4, atol=5e-5, equal_nan=True)
                except AssertionError as error:
                    found.setdefault(f"{source_of(case)}[{position}]", " ".join(str(error).split()))
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_the_file_computes_what_pytorch_does(family, path):
    assert mismatches(FAMILIES[family], path) == {}
