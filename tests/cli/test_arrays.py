import numpy as np
import pytest
import safetensors.numpy
from torch import nn

import fxq
from fxq.capture.tracing import binder_for
from fxq.cli.arrays import read_arrays

ROWS, CLASSES = np.arange(12, dtype=np.float32).reshape(4, 3), np.arange(4)


class One(nn.Module):
    def forward(self, features): ...


class Two(nn.Module):
    def forward(self, x, y): ...


class Voice(nn.Module):
    def forward(self, x, speaker=None): ...


class Encoder(nn.Module):
    def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs): ...


def reading(path, model, columns=(), select=None):
    return read_arrays(path, binder_for(model(), select), columns, 99, 99)


def test_every_format_gives_the_same_batches(tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    np.savez(tmp_path / "x.npz", pixels=ROWS, labels=CLASSES)
    safetensors.numpy.save_file({"pixels": ROWS}, tmp_path / "x.safetensors")
    for name in ("x.npy", "x.npz", "x.safetensors"):
        np.testing.assert_equal(
            [tuple(map(np.asarray, batch)) for batch in reading(tmp_path / name, One).batches], [(ROWS,)]
        )


@pytest.mark.parametrize(
    ("model", "arrays", "columns", "batch"),
    [
        (One, {"y": CLASSES, "x": ROWS}, [], (ROWS,)),
        (One, {"X_train": ROWS, "Y_train": -ROWS}, [], (ROWS,)),
        (One, {"images": ROWS, "digits": CLASSES}, [], (ROWS,)),
        (One, {"features": ROWS, "mean": ROWS[0], "names": np.array([{}])}, [], {"features": ROWS}),
        (One, {"arr_0": ROWS, "arr_1": CLASSES}, [], (ROWS,)),
        (One, {"x_train": ROWS, "x_test": ROWS[:2]}, ["x_train"], (ROWS,)),
        (Two, {"y": -ROWS, "x": ROWS}, [], {"x": ROWS, "y": -ROWS}),
        (Two, {"arr_0": ROWS, "arr_1": -ROWS, "arr_2": CLASSES}, [], (ROWS, -ROWS)),
        (Two, {"a": ROWS, "b": -ROWS}, ["b", "a"], (-ROWS, ROWS)),
        (Voice, {"x": ROWS, "speaker": CLASSES, "y": CLASSES}, [], {"x": ROWS, "speaker": CLASSES}),
        (Encoder, {"input_ids": ROWS, "y": CLASSES, "labels": CLASSES}, [], {"input_ids": ROWS}),
        (Encoder, {"x": ROWS, "labels": CLASSES}, [], (ROWS,)),
    ],
)
def test_the_model_gets_its_inputs(model, arrays, columns, batch, tmp_path):
    np.savez(path := tmp_path / "x.npz", **arrays)
    np.testing.assert_equal(list(reading(path, model, columns).batches), [batch])


def test_what_is_passed_over_is_named(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=ROWS, y=CLASSES)
    assert str(reading(path, One)) == f"Read 4 samples in the array 'x' of {path}\nPassed over the array 'y'"


@pytest.mark.parametrize(
    ("model", "arrays"),
    [
        (One, {f"arr_{index}": ROWS for index in range(20)}),
        (One, {"arr_0": ROWS, "arr_1": ROWS}),
        (One, {"arr_0": ROWS, "arr_1": CLASSES, "arr_2": CLASSES}),
        (One, {"noisy": ROWS, "clean": ROWS}),
        (Two, {"a": ROWS, "b": ROWS}),
        (Voice, {"x": ROWS, "speakers": CLASSES}),
        (Voice, {"sound": ROWS, "speakers": CLASSES}),
    ],
)
def test_arrays_without_a_clear_place_are_refused_unless_a_function_picks(model, arrays, tmp_path):
    np.savez(path := tmp_path / "x.npz", **arrays)
    with pytest.raises(fxq.FxqError, match="--column"):
        reading(path, model)
    assert len(next(reading(path, model, select=print).batches)) == len(arrays)
