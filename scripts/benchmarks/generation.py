"""Folders that generate, beside the float models."""

import csv
import itertools
import re
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from fxq.analysis.timing import megabytes
from fxq.cli.audio import read_audio
from fxq.cli.main import main as fxq_command
from fxq.execution.figures import logit_error
from fxq.generative.stepping import Stepper

_LANGUAGE_MODEL, _WHISPER, _T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny", "google-t5/t5-small"
_WINDOW, _WINDOWS = 512, 12
_CALIBRATION, _EVALUATION, _MOST_TOKENS = 16, 40, 40


def _quantized(name: str, data: Path, folder: Path, *options: str) -> Path:
    fxq_command(["quantize", f"hf:{name}", "--data", str(data), "-o", f"{folder}/", *options])
    return folder


@torch.no_grad()
def language_model(data: Path, effort: str) -> None:
    """SmolLM2 at w4, stepped through its cache"""
    texts, model = data / "wikitext2", transformers.AutoModelForCausalLM.from_pretrained(_LANGUAGE_MODEL).float()
    ids = transformers.AutoTokenizer.from_pretrained(_LANGUAGE_MODEL)((texts / "test.txt").read_text("utf-8")).input_ids
    with tempfile.TemporaryDirectory() as scratch:
        folder = _quantized(_LANGUAGE_MODEL, texts / "valid.txt", Path(scratch), "--scheme", "w4", "--effort", effort)
        stepper, errors = Stepper(folder), []
        for window in torch.tensor(ids[: _WINDOW * _WINDOWS]).view(_WINDOWS, 1, _WINDOW)[..., :-1]:
            actual = torch.stack(list(stepper.logits({"input_ids": window}, _WINDOW // 2 + 1)))
            errors.append(logit_error("logits", model(window).logits[0, _WINDOW // 2 :], actual))
        kl, same = (statistics.fmean(getattr(own, name) for own in errors) for name in ("kl", "agreement"))
        print(f"fxq: KL {kl:.4f}, same top token {same:.1%}, {megabytes(folder):.1f} MB")


def _sentences(data: Path, split: str, count: int) -> list[str]:
    rows = csv.reader((data / "stsb" / f"{split}.csv").read_text("utf-8").splitlines())
    return list(itertools.islice(dict.fromkeys(row[0] for row in rows), 0, 5 * count, 5))


def _in_float(model: nn.Module, arguments: Mapping[str, Tensor], prompt: int) -> Iterator[Tensor]:
    """As `Stepper.logits`, but without a cache."""
    ids, source = arguments["decoder_input_ids"], {model.main_input_name: arguments[model.main_input_name]}
    encoded = model.get_encoder()(**source)
    for stop in range(prompt, ids.shape[1] + 1):
        yield model(encoder_outputs=encoded, decoder_input_ids=ids[:, :stop], use_cache=False).logits[0, -1]


def _greedy(logits_of, source: Mapping[str, Tensor], prompt: list[int], end: int) -> Tensor:
    """Each step reads only the tokens before it, so they are filled in on the way."""
    ids = torch.tensor([[*prompt, *[end] * _MOST_TOKENS]])
    steps = logits_of({**source, "decoder_input_ids": ids}, len(prompt))
    for place, logits in zip(range(len(prompt), ids.shape[1]), steps, strict=False):
        ids[0, place] = logits.argmax()
        if ids[0, place] == end:
            return ids[:, : place + 1]
    return ids


def _word_error_rate(said: Sequence[str], heard: Sequence[str]) -> float:
    import jiwer

    return jiwer.wer(*([re.sub(r"[^\w\s]", "", own.lower()) for own in side] for side in (said, heard)))


def _compare(
    name: str, model: nn.Module, folder: Path, sources: list, prompt: list[int], end: int
) -> list[list[Tensor]]:
    """Returns what the float model says, and what the folder does."""
    stepper = Stepper(folder)
    runners = (lambda *arguments: _in_float(model, *arguments), stepper.logits)
    wanted, actual = ([_greedy(runner, own, prompt, end) for own in sources] for runner in runners)
    forced = [
        logits.argmax() == token
        for source, ids in zip(sources, wanted, strict=True)
        for logits, token in zip(
            stepper.logits({**source, "decoder_input_ids": ids[:, :-1]}, len(prompt)),
            ids[0, len(prompt) :],
            strict=True,
        )
    ]
    whole = sum(one.equal(other) for one, other in zip(wanted, actual, strict=True))
    print(
        f"{name}: {megabytes(folder):.1f} MB, same top token {sum(forced) / len(forced):.1%} of {len(forced)}, "
        f"same whole answer {whole} of {len(sources)}"
    )
    return [wanted, actual]


@torch.no_grad()
def translation(data: Path, schemes: list[str]) -> None:
    """t5-small, from English to German"""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(_T5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_T5)
    known, unseen = (
        [f"translate English to German: {own}" for own in _sentences(data, *part)]
        for part in (("train", 8 * _CALIBRATION), ("dev", _EVALUATION))
    )
    sources = [tokenizer(own, return_tensors="pt") for own in unseen]
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "tasks.txt")).write_text("\n".join(known), "utf-8")
        for scheme in schemes:
            folder = _quantized(_T5, text, Path(scratch, scheme), "--scheme", scheme)
            _compare(f"t5-small, {scheme}", model, folder, sources, [tokenizer.pad_token_id], tokenizer.eos_token_id)


@torch.no_grad()
def transcription(data: Path, schemes: list[str]) -> None:
    """whisper-tiny, on speech from espeak-ng"""
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(_WHISPER)
    processor, said = transformers.AutoProcessor.from_pretrained(_WHISPER), _sentences(data, "dev", _EVALUATION)
    marks = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>", "<|endoftext|>"]
    *prompt, end = processor.tokenizer.convert_tokens_to_ids(marks)

    def spoken(sentences: Sequence[str], folder: Path) -> list[Path]:
        folder.mkdir()
        for file, sentence in (files := {folder / f"{i}.wav": own for i, own in enumerate(sentences)}).items():
            subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", file, "--", sentence], check=True)
        return list(files)

    with tempfile.TemporaryDirectory() as scratch:
        spoken(_sentences(data, "train", _CALIBRATION), known := Path(scratch, "known"))
        sounds = (read_audio(file, 16000) for file in spoken(said, Path(scratch, "unseen")))
        sources = [processor(own, sampling_rate=16000, return_tensors="pt") for own in sounds]
        for scheme in schemes:
            folder = _quantized(_WHISPER, known, Path(scratch, scheme), "--scheme", scheme, "--batch-size", "2")
            answers = _compare(f"whisper-tiny, {scheme}", model, folder, sources, prompt, end)
            rates = (
                _word_error_rate(said, [processor.decode(ids[0], skip_special_tokens=True) for ids in own])
                for own in answers
            )
            print("Word error rate: float {:.1%}, quantized {:.1%}".format(*rates), flush=True)
