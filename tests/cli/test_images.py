import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fxq
from fxq.cli.data import DataOptions, read_data
from fxq.cli.models import Source
from tests.support import Lambda

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def reading(path, model=None, **options):
    model = nn.Identity() if model is None else model
    return read_data(path, Source(model), DataOptions(samples=99, batch_size=99), **options)


def read(path, model=None, **options):
    [batch] = reading(path, model, **options).batches
    return batch


def shades(path):
    return (read(path).mean((1, 2, 3)) * 255).tolist()


def photo(path, shade=200):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), (shade,) * 3).save(path, None if path.suffix else "PNG")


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


def test_twelve_bits_of_colour_are_refused_too(tmp_path):
    def write(white):
        (tmp_path / "a.ppm").write_bytes(b"P6 8 8 65535 " + (RAMP * white).repeat(3).astype(">u2").tobytes())

    write(65535)
    assert shades(tmp_path) == pytest.approx([127.5], abs=0.5)
    write(4095)
    with pytest.raises(fxq.FxqError, match="no value above 4095"):
        read(tmp_path)


def test_a_folder_as_users_have_it(tmp_path):
    (nested := tmp_path / "cats").mkdir()
    for mode, name in (("L", "a.JPG"), ("RGBA", "b.png"), ("P", "c.gif"), ("CMYK", "d.jpeg")):
        Image.new("RGB", (8, 8), "white").convert(mode).save(nested / name)
    for name in ("e.avif", "f.jp2", "g.tga", "download"):
        photo(nested / name, 255)
    for stray in ("notes.txt", "._a.JPG", ".DS_Store", "a.CR2", "paper.pdf", "LICENSE"):
        (nested / stray).write_text("stray")

    torch.testing.assert_close(read(tmp_path), torch.ones(8, 3, 8, 8), atol=0.02, rtol=0)
    assert str(reading(tmp_path)).splitlines() == [
        f"Read 8 images in {tmp_path}, as RGB",
        "Passed over 1 other file; 1 .cr2 file; 1 .txt file; 1 .pdf file",
    ]


def test_linked_folders_are_read_once_at_any_depth(tmp_path):
    for name, shade in (("data/train/night/a.png", 10), ("disk/day/b.png", 200), ("unrelated/c.png", 90)):
        photo(tmp_path / name, shade)
    links = {"train/day": "../../disk/day", "valid": "train", "train/night/loop": "..", "up": ".."}
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target, target_is_directory=True)
    assert shades(tmp_path / "data") == pytest.approx([200, 10])


def test_photos_that_cannot_be_read_may_be_few(tmp_path):
    photo(tmp_path / "cover.png")
    (tmp_path / "holiday.HEIC").write_bytes(b"ftypheic")
    (tmp_path / "day").symlink_to("unmounted")
    with pytest.raises(fxq.FxqError, match=r"can read 1 image in .*, but not 1 broken link, 1 \.heic file"):
        read(tmp_path)
    for index in range(20):
        photo(tmp_path / f"{index}.png")
    assert reading(tmp_path).passed_over == ["1 broken link", "1 .heic file"]


@pytest.mark.parametrize(
    ("model", "channels"),
    [
        (lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)), 1),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), 1),
        (lambda: nn.Sequential(Lambda(lambda _, x: x.view(-1, 64)), nn.Linear(64, 2)), 1),
        (lambda: torch.export.export(nn.Conv2d(1, 2, 3), (torch.rand(2, 1, 8, 8),)), 1),
        (lambda: fxq.trace(nn.Conv2d(1, 2, 3), torch.rand(2, 1, 8, 8)), 1),
        (lambda: nn.Conv2d(3, 2, 3), 3),
        (lambda: nn.Sequential(Lambda(lambda _, x: x.mean(1, True)), nn.Conv2d(1, 2, 3)), 3),
    ],
)
def test_images_get_the_channels_that_the_model_takes(model, channels, tmp_path):
    for name in ("a.png", "b.png"):
        save(tmp_path / name, (RAMP * 255).round(), "u1")
    expected = torch.tensor(RAMP).float().expand(2, channels, 8, 8)
    torch.testing.assert_close(read(tmp_path, model()), expected, atol=0.002, rtol=0)


def test_the_trial_of_channels_leaves_the_model_as_it_was(tmp_path):
    photo(tmp_path / "a.png")
    read(tmp_path, norm := nn.BatchNorm2d(1))
    assert norm.training and norm.running_mean.item() == 0


def test_a_model_that_normalizes_frames_gets_the_pixels_themselves(tmp_path):
    photo(tmp_path / "a.png", 17)
    assert read(tmp_path, takes_frames=True).equal(torch.full((1, 8, 8, 3), 17, dtype=torch.uint8))
