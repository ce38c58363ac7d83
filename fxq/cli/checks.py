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
from fxq.cli.data import DataOptions, read_data
from fxq.cli.models import Source, is_published, load_callable, load_model, load_target
from fxq.cli.overwriting import check_outputs, input_files
from fxq.errors import FxqError
from fxq.execution.figures import OutputError

_FAILED = 3


def run_analyze(arguments: argparse.Namespace) -> int:
    if arguments.output and writable(arguments.output).suffix.lower() not in (".html", ".htm", ".json"):
        raise FxqError(f"Cannot tell the format of {arguments.output}. End its name in .html or .json.")
    quantized, model = _saved(arguments)
    if arguments.output:
        inputs = [arguments.saved, *input_files(arguments.data, model)]
        check_outputs([arguments.output], inputs, lambda file: file.resolve().suffix.lower() == ".json")
    batches, options = _data(arguments, quantized, model)
    report = analyze(quantized, batches, **options)
    if arguments.output:
        report.save(arguments.output)
    print(report.to_json() if arguments.json else report)
    return 0 if _reaches(report.output_errors, arguments) else _FAILED


def run_verify(arguments: argparse.Namespace) -> int:
    quantized, model = _saved(arguments)
    if arguments.target:
        quantized.target = load_target(arguments.target)
    batches, options = _data(arguments, quantized, model)
    found = verify(quantized, arguments.file, batches, **options)
    print(found.to_json() if arguments.json else found)
    is_too_slow = found.is_slower and not arguments.allow_slower
    return _FAILED if found.is_wrong or is_too_slow or not _reaches(found.output_errors, arguments) else 0


def _saved(arguments: argparse.Namespace) -> tuple[QuantizedModel, str | None]:
    """The quantized model, and the MODEL whose preprocessing it needs."""
    if not isinstance(quantized := load(arguments.saved), QuantizedModel):
        raise FxqError(f"{arguments.saved} holds a float graph. Give a file from `fxq quantize --save`.")
    remembered = quantized.graph.extensions.get("fxq.preprocessing")
    return quantized, arguments.model or (remembered if is_published(remembered) else None)


def _data(
    arguments: argparse.Namespace, quantized: QuantizedModel, model: str | None
) -> tuple[Iterator[Any], dict[str, Any]]:
    source = load_model(model) if model else Source(quantized.graph)
    takes_frames = binder_for(quantized.graph, None).pixels
    data = read_data(arguments.data, source, DataOptions.of(arguments), takes_frames=bool(takes_frames))
    print(data, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    inputs = arguments.inputs and load_callable(arguments.inputs)
    return data.batches, {"samples": arguments.samples, "inputs": inputs}


def _reaches(errors: Sequence[OutputError], arguments: argparse.Namespace) -> bool:
    return min(error.worst_db for error in errors) >= (-math.inf if arguments.min_sqnr is None else arguments.min_sqnr)
