"""`fxq analyze` and `fxq verify`."""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from fxq._support.files import writable
from fxq.api.analyzing import analyze
from fxq.api.quantized import QuantizedModel
from fxq.api.saving import load
from fxq.api.verifying import verify
from fxq.capture.tracing import binder_for
from fxq.cli.data import DataOptions, data_files, read_data
from fxq.cli.models import Source, files_named_by, folder_of, is_published, load_callable, load_model
from fxq.cli.overwriting import Inputs
from fxq.errors import FxqError
from fxq.execution.figures import OutputError

_FAILED = 3


def run_analyze(arguments: argparse.Namespace) -> int:
    if arguments.output and writable(arguments.output).suffix.lower() not in (".html", ".htm", ".json"):
        raise FxqError(f"Cannot tell the format of {arguments.output}. End its name in .html or .json.")
    outputs = [arguments.output] if arguments.output else []
    named = [arguments.saved, *files_named_by(arguments.model, arguments.inputs), *data_files(arguments.data)]
    read = Inputs(named, folder_of(arguments.model or ""))
    read.check_spared_by(outputs)
    with read.watching():
        quantized, batches, options = _inputs(arguments)
        report = analyze(quantized, batches, **options)
    if not arguments.model and (spec := _remembered(quantized)):
        Inputs((), folder_of(spec)).check_spared_by(outputs)
    read.check_spared_by(outputs)
    if arguments.output:
        report.save(arguments.output)
    print(report.to_json() if arguments.json else report)
    return 0 if _reaches(report.output_errors, arguments) else _FAILED


def run_verify(arguments: argparse.Namespace) -> int:
    quantized, batches, options = _inputs(arguments)
    found = verify(quantized, arguments.file, batches, **options)
    print(found.to_json() if arguments.json else found)
    is_too_slow = found.is_slower and not arguments.allow_slower
    return _FAILED if found.is_wrong or is_too_slow or not _reaches(found.output_errors, arguments) else 0


def _inputs(arguments: argparse.Namespace) -> tuple[QuantizedModel, Iterator[Any], dict[str, Any]]:
    if not isinstance(quantized := load(arguments.saved), QuantizedModel):
        raise FxqError(f"{arguments.saved} holds a float graph. Give a file from `fxq quantize --save`.")
    spec = arguments.model or _remembered(quantized)
    source, takes_frames = (
        load_model(spec) if spec else Source(quantized.graph),
        binder_for(quantized.graph, None).pixels,
    )
    data = read_data(arguments.data, source, DataOptions.of(arguments), takes_frames=bool(takes_frames))
    print(data, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    inputs = arguments.inputs and load_callable(arguments.inputs)
    return quantized, data.batches, {"samples": arguments.samples, "inputs": inputs}


def _remembered(quantized: QuantizedModel) -> str | None:
    spec = quantized.graph.extensions.get("fxq.preprocessing")
    return spec if is_published(spec) else None


def _reaches(errors: Sequence[OutputError], arguments: argparse.Namespace) -> bool:
    return min(error.worst_db for error in errors) >= (-math.inf if arguments.min_sqnr is None else arguments.min_sqnr)
