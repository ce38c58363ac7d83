"""fxq's GGUF files beside those of llama.cpp's own quantizer, whose programs must be on the PATH."""

import re
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers

import fxq
from fxq.analysis.timing import float_graph, megabytes
from fxq.api.targets import BACKENDS
from fxq.cli.main import main as fxq_command

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WINDOW, _CALIBRATION_WINDOWS, _WINDOWS = 512, 32, 12
_PEERS = ("Q4_0", "IQ4_NL", "Q4_K_M")
_OURS = (("--scheme", "w4"), ("--scheme", "w4", "--max-size", "105"))


def in_llama_cpp(data: Path) -> None:
    """SmolLM2 in GGUF, by fxq and by llama-quantize with an importance matrix"""
    known, unseen = (data / "wikitext2" / name for name in ("valid.txt", "test.txt"))
    with tempfile.TemporaryDirectory() as scratch:
        plain, importance, logits, file = (Path(scratch, name) for name in ("f16.gguf", "i.gguf", "logits", "q.gguf"))
        _write_float16(plain)
        _run("llama-imatrix", "-m", plain, *_windows(known, _CALIBRATION_WINDOWS), "--no-ppl", "-o", importance)
        _run("llama-perplexity", "-m", plain, *_windows(unseen, _WINDOWS), "--kl-divergence-base", logits)
        for kind in _PEERS:
            _run("llama-quantize", "--imatrix", importance, plain, file, kind)
            _judge(f"llama.cpp, {kind}", file, logits)
        for options in _OURS:
            paths = "--data", str(known), "-o", str(file)
            fxq_command(["quantize", f"hf:{_MODEL}", "--target", "llama.cpp", *paths, *options])
            _judge(f"fxq, {' '.join(options)}", file, logits)


def _write_float16(path: Path) -> None:
    model, backend = transformers.AutoModelForCausalLM.from_pretrained(_MODEL).float(), BACKENDS["llama.cpp"]
    quantized = fxq.quantize(model, [torch.arange(16).view(2, 8)], target=backend, effort="fast")
    backend.write(float_graph(quantized.graph, backend), path, _skeleton=quantized._skeleton)


def _windows(text: Path, count: int) -> list[object]:
    return ["-f", text, "-c", _WINDOW, "-b", _WINDOW, "--chunks", count]


def _judge(title: str, file: Path, logits: Path) -> None:
    sizes = "-c", _WINDOW, "-b", _WINDOW
    report = _run("llama-perplexity", "-m", file, *sizes, "--kl-divergence-base", logits, "--kl-divergence")
    kl, same = (float(re.findall(rf"{label}:\s+([\d.]+)", report)[-1]) for label in (r"Mean\s+KLD", "Same top p"))
    print(f"{title}: KL {kl:.4f}, same top token {same:.1f}%, {megabytes(file):.1f} MB", flush=True)


def _run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
