import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fxq
from fxq.cli.data import read_batches
from fxq.cli.models import Source

RAMP = np.linspace(0, 1, 64).reshape(8, 8)
ROWS = np.ones((4, 3), np.float32)


def read(path, model=None, **options):
    [batch] = read_batches(path, Source(model), samples=99, batch_size=99, image_size=None, **options)
    return batch


def save(path, values, dtype):
    Image.fromarray(values.astype(dtype)).save(path)


@pytest.mark.parametrize(
    ("name", "values", "dtype"),
    [
        ("a.png", RAMP * 65535, "<u2"),
        ("a.tif", RAMP * 65535, "<u2"),
        ("a.tif", RAMP * 65535, ">u2"),
        ("a.pgm", RAMP * 65535, "i4"),
        ("a.tif", RAMP, "f4"),
        ("a.tif", (RAMP * 255).round(), "f4"),
        ("a.tif", (RAMP * 255).round(), "i4"),
    ],
)
def test_deep_images_keep_their_shades(name, values, dtype, tmp_path):
    save(tmp_path / name, values, dtype)
    torch.testing.assert_close(read(tmp_path), torch.tensor(RAMP).float().expand(1, 3, 8, 8), atol=0.002, rtol=0)


@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        (RAMP * 4095, "u2", "no value above 4095"),
        (RAMP * 7.5, "f4", "a.tif holds values from 0 to 7.5"),
        (RAMP * 3000 - 1000, "i4", "from -1000 to 2000"),
        (RAMP * np.nan, "f4", "from nan"),
    ],
)
def test_images_without_a_known_white_are_refused(values, dtype, message, tmp_path):
    save(tmp_path / "a.tif", values, dtype)
    with pytest.raises(fxq.FxqError, match=f"{message}.*npy"):
        read(tmp_path)


def test_one_dark_image_among_others_is_dark(tmp_path):
    save(tmp_path / "a.png", RAMP * 2570, "u2")
    save(tmp_path / "b.png", RAMP * 65535, "u2")
    assert (read(tmp_path).amax((1, 2, 3)) * 255).tolist() == pytest.approx([10, 255])


@pytest.mark.parametrize("arrays", [[ROWS] * 20, [ROWS] * 2, [ROWS, np.arange(4), np.arange(4)]])
def test_arrays_that_the_model_cannot_take_are_refused(arrays, tmp_path):
    np.savez(path := tmp_path / "x.npz", *arrays)
    with pytest.raises(fxq.FxqError, match=f"holds {len(arrays)} arrays, but the model takes 1"):
        read(path, nn.Linear(3, 2))
    assert len(read(path, nn.Linear(3, 2), inputs="pick.py:first")) == len(arrays)


def test_arguments_and_class_labels_are_taken(tmp_path):
    np.savez(tmp_path / "x.npz", ROWS, 2 * ROWS, np.arange(4))
    np.testing.assert_array_equal(read(tmp_path / "x.npz", nn.Bilinear(3, 3, 2))[1], 2 * ROWS)
