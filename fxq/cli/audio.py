"""Reading a folder of sound."""

import math
from pathlib import Path

import numpy as np

from fxq._support.extras import require
from fxq.errors import FxqError, first_line

_SUFFIXES = (".flac", ".mp3", ".ogg", ".opus", ".wav")
_MOST_SECONDS = 30


def audio_files(folder: Path) -> list[Path]:
    """In subfolders too, without hidden ones."""
    files = (file for file in folder.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file())
    return sorted(file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts))


def read_audio(file: Path, rate: int) -> np.ndarray:
    """Its start, as one channel at `rate`."""
    soundfile, signal = require("soundfile", "audio"), require("scipy.signal", "audio")
    try:
        own_rate = soundfile.info(file).samplerate
        samples, _ = soundfile.read(file, _MOST_SECONDS * own_rate, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise FxqError(
            f"Cannot read {file} as sound: {first_line(error)}. Save it as WAV or FLAC, or remove it."
        ) from error
    if not len(samples):
        raise FxqError(f"{file} holds no sound. Remove it.")
    shared = math.gcd(rate, own_rate)
    return signal.resample_poly(samples.mean(1), rate // shared, own_rate // shared)
