"""`fxq quantize`."""

import argparse
import importlib.util
import itertools
import sys
import tempfile
import warnings
from pathlib import Path

from torch import nn

from fxq._files import writable
from fxq.api import quantize
from fxq.calibration.feeds import Feed
from fxq.capture.tracing import binder_for
from fxq.cli.data import read_batches
from fxq.cli.measuring import export_float, latencies, megabytes, open_session
from fxq.cli.models import load_callable, load_model
from fxq.errors import AccuracyWarning, FxqError, first_line, suggest
from fxq.model import QuantizedModel


def run_quantize(arguments: argparse.Namespace) -> None:
    _check_destinations(arguments)
    source = load_model(arguments.model)
    reading = {name: getattr(arguments, name) for name in ("samples", "batch_size", "image_size")}
    batches = read_batches(arguments.data, source, **reading)
    first = next(batches)
    options = {
        name: getattr(arguments, name)
        for name in ("target", "scheme", "effort", "ranges", "steps", "device", "progress")
    }
    options["overrides"] = {_override_key(key): scheme for key, scheme in arguments.override}
    options["dynamic_shapes"] = dict(arguments.dynamic_shapes) or None
    options["inputs"] = arguments.inputs and load_callable(arguments.inputs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AccuracyWarning)
        if arguments.submodule:
            parts = quantize(
                source.model, itertools.chain([first], batches), submodules=arguments.submodule, **options
            ).parts
            for path, part in parts.items():
                _write(part, _for_part(arguments.output, path), arguments.save and _for_part(arguments.save, path))
        else:
            quantized = quantize(source.model, itertools.chain([first], batches), **options)
            _write(quantized, arguments.output, arguments.save)
            feed = Feed.bound(quantized.graph, binder_for(source.model, options["inputs"])(first))
            print(_measured(quantized, arguments.output, feed))
    for warning in caught:
        if warning.category is AccuracyWarning:
            print(f"fxq: warning: {warning.message}", file=sys.stderr)


def _check_destinations(arguments: argparse.Namespace) -> None:
    written = [writable(path).resolve() for path in (arguments.output, arguments.save) if path]
    read = {
        arguments.data.resolve(),
        Path(arguments.model).resolve(),
        Path(arguments.model.rpartition(":")[0]).resolve(),
    }
    if len(set(written)) < len(written) or not read.isdisjoint(written):
        raise FxqError("An output would overwrite the model, the data or the other output. Give each its own name.")


def _override_key(text: str) -> str | type:
    if not text.startswith(("nn.", "torch.nn.")):
        return text
    name = text.rpartition(".")[2]
    if not isinstance(found := getattr(nn, name, None), type):
        raise FxqError(f"torch.nn has no module type {name!r}. {suggest(name, dir(nn))}")
    return found


def _for_part(path: Path, part: str) -> Path:
    return path.with_name(f"{path.stem}.{part}{path.suffix}")


def _write(quantized: QuantizedModel, output: Path, save: Path | None) -> None:
    if save:
        quantized.save(save)
    quantized.export(output)
    float_size = sum(variable.value.nbytes for variable in quantized.graph.variables.values() if variable.is_parameter)
    print(quantized.summary())
    print(f"Wrote {output}: {megabytes(output):.1f} MB, from {float_size / 1e6:.1f} MB of float weights")


def _measured(quantized: QuantizedModel, output: Path, feed: Feed) -> str:
    if not importlib.util.find_spec("onnxruntime"):
        return "Latency was not measured: install the 'onnxruntime' extra for that."
    with tempfile.TemporaryDirectory() as folder:
        export_float(quantized, Path(folder, "float.onnx"))
        try:
            sessions = [open_session(path) for path in (Path(folder, "float.onnx"), output)]
            before, after = latencies(sessions, feed.inputs)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise FxqError(f"{output} was written, but ONNX Runtime cannot run it: {first_line(error)}.") from error
    verdict = f"{before / after:.1f} times as fast" if after < before else "no faster"
    return (
        f"Latency in ONNX Runtime for {list(feed.inputs[0].shape)}: {after:.1f} ms, float {before:.1f} ms ({verdict})"
    )
