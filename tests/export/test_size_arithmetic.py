"""Sizes that a model computes in floats."""

import math

import torch

from tests.support import Lambda, export_float, session


def test_a_file_rounds_a_scaled_size_as_python_does(path):
    def scaled(m, x):
        length = x.shape[0]
        sizes = torch.sym_int(length * (64 / length)), math.floor(length * 0.7), math.ceil(length * 1.1)
        return [x.new_zeros(size) for size in sizes]

    export_float(model := Lambda(scaled), torch.ones(20), path)
    opened = session(path)
    for x in map(torch.ones, range(2, 200)):
        assert list(map(len, opened.run(None, {"x": x.numpy()}))) == list(map(len, model(x))), len(x)
