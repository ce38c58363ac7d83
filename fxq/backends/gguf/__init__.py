"""GGUF files, for llama.cpp."""

from fxq.planning.backend import Backend

BACKENDS: list[Backend] = []
