"""Reading sound files."""

import math
from pathlib import Path

import numpy as np

from fxq._support.extras import require
from fxq.cli.folders import Kind
from fxq.errors import FxqError, first_line

_SUFFIXES = {".aif", ".aifc", ".aiff", ".au", ".caf", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".sph", ".w64", ".wav"}
_UNREADABLE = {".3gp", ".aac", ".ac3", ".amr", ".ape", ".m4a", ".m4b", ".mka", ".mp4", ".pcm", ".webm", ".wma", ".wv"}
_MOST_SECONDS = 30

SOUNDS = Kind("sound", lambda file: file.suffix.lower() in _SUFFIXES, _UNREADABLE, "WAV, FLAC, Ogg or MP3")


def read_audio(file: Path, rate: int) -> np.ndarray:
    """Its start, as one channel at `rate`."""
    soundfile, signal = require("soundfile", "audio"), require("scipy.signal", "audio")
    try:
        stored_rate = soundfile.info(file).samplerate
        samples, _ = soundfile.read(file, _MOST_SECONDS * stored_rate, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise FxqError(
            f"Cannot read {file} as sound: {first_line(error)}. Save it as WAV or FLAC, or remove it."
        ) from error
    if not len(samples):
        raise FxqError(f"{file} holds no sound. Remove it.")
    shared = math.gcd(rate, stored_rate)
    return signal.resample_poly(samples.mean(1), rate // shared, stored_rate // shared)
