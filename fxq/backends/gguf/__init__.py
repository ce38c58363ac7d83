"""GGUF files, which llama.cpp runs. They hold a language model's own tensors, its settings and its tokenizer."""

from fxq.backends.gguf.backend import LlamaCpp

BACKENDS = [LlamaCpp()]
