"""`fxq quantize`."""

import argparse
import importlib.util
import itertools
import sys
import tempfile
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxq._support.files import PathLike, names_folder, writable_folder
from fxq._support.manifest import Manifest
from fxq.analysis.timing import export_float, latencies, megabytes
from fxq.api.pipeline import quantize
from fxq.api.quantized import QuantizedModel
from fxq.api.targets import backend_for
from fxq.cli.data import DataOptions, read_data
from fxq.cli.models import is_published, load_callable, load_model, load_pass, load_target
from fxq.cli.overwriting import check_outputs, input_files
from fxq.errors import (
    AccuracyWarning,
    FolderWarning,
    FxqError,
    NotRunWarning,
    SpeedWarning,
    check_choice,
    first_line,
    suggest,
)
from fxq.execution.feeds import Feed
from fxq.execution.sample import feeds_from, pieces, resized
from fxq.generative.caches import cache_shapes
from fxq.generative.checking import step_through
from fxq.generative.stepping import DECODER, ENCODER, SECOND_HALF, generates
from fxq.ir.float32 import with_float_interface
from fxq.onnx.chip import FILE_FORMATS

_SUFFIXES_IN_A_FOLDER = (".onnx", ".data", ".json", ".txt", ".jinja", ".model")


def run_quantize(arguments: argparse.Namespace) -> None:
    folder, arguments.output = names_folder(arguments.output) and arguments.output, Path(arguments.output)
    if folder:
        _check_folder(arguments)
    else:
        check_choice("format", arguments.format or "qdq", FILE_FORMATS)
    specs = (arguments.model, arguments.inputs, arguments.metric, arguments.target, *arguments.passes)
    inputs = input_files(arguments.data, *specs)
    # Such a folder is made only when there is something to put in it, and until then holds nothing to spare.
    saves_in_new_folder = folder and not arguments.output.exists() and _saves_in_output(arguments)
    if not saves_in_new_folder:
        check_outputs([path for path in (not folder and arguments.output, arguments.save) if path], inputs)
    source, options = load_model(arguments.model, arguments.device), _options(arguments)
    if folder:
        _check_fits_folder(source.model, arguments.output)
    data = read_data(arguments.data, source, DataOptions.of(arguments), takes_frames=bool(arguments.pixels))
    first = next(data.batches)
    file_format = arguments.format or getattr(backend_for(options["target"]), "target").file_format  # noqa: B009
    check_outputs([] if folder else _outputs(arguments, file_format, arguments.submodule), inputs)
    print(data, flush=True)
    exporting = {"format": arguments.format, "opset": arguments.opset, "sizes": dict(arguments.size)}
    exporting |= {"float_type": arguments.float_type and getattr(torch, arguments.float_type), "check": arguments.check}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AccuracyWarning)
        quantized = quantize(source.model, itertools.chain([first], data.batches), **options)
        parts = quantized.parts if arguments.submodule else {}
        check_outputs([] if folder else _outputs(arguments, file_format, parts), inputs)
        for path, part in parts.items():
            _write(
                part, _for_part(arguments.output, path), arguments.save and _for_part(arguments.save, path), exporting
            )
        if not parts:
            if is_published(arguments.model):
                quantized.graph.extensions["fxq.preprocessing"] = arguments.model
            if saves_in_new_folder:
                _make_folder(arguments.output)
            _write(quantized, folder or arguments.output, arguments.save, exporting)
            feed = next(feeds_from(quantized.graph, [first], options["inputs"]))
            print(_measured(quantized, arguments.output, feed, exporting))
    for warning in caught:
        if warning.category in (AccuracyWarning, NotRunWarning, SpeedWarning, FolderWarning):
            print(f"fxq: warning: {warning.message}", file=sys.stderr)


def _check_folder(arguments: argparse.Namespace) -> None:
    from fxq.generative.folders import FOLDER_FORMATS  # importing the ONNX libraries takes seconds

    if not arguments.model.startswith("hf:") or arguments.submodule or arguments.pixels:
        raise FxqError(f"Cannot write {arguments.output}: it is a folder, which takes a whole hf: model. Name a file.")
    check_choice("format for a folder", arguments.format or "qdq", FOLDER_FORMATS)
    writable_folder(arguments.output)
    if _saves_in_output(arguments) and arguments.save.suffix.lower() in _SUFFIXES_IN_A_FOLDER:
        raise FxqError(f"One of the folder's own files might overwrite {arguments.save}. End its name in .fxq.")
    if arguments.save and arguments.save.resolve() == arguments.output.resolve():
        raise FxqError(f"One output would overwrite another, at {arguments.save}. Give each its own name.")


def _saves_in_output(arguments: argparse.Namespace) -> bool:
    return bool(arguments.save) and arguments.save.resolve().parent == arguments.output.resolve()


def _check_fits_folder(model: Any, folder: Path) -> None:
    """Export would refuse these too, but a refusal should not wait for the work."""
    if model.can_generate():
        cache_shapes(model)
    graphs = (ENCODER, SECOND_HALF) if model.can_generate() and model.config.is_encoder_decoder else (DECODER,)
    if name := next(filter(Manifest.read(folder).is_users, graphs), None):
        raise FxqError(f"Writing {folder} would overwrite your {folder / name}. Move it away, or name another folder.")


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise FxqError(f"Cannot write {folder}: {error.strerror}. Choose another place.") from error


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {
        name: getattr(arguments, name)
        for name in ("target", "scheme", "effort", "ranges", "steps", "device", "progress", "min_sqnr", "max_drop")
    }
    options["overrides"] = {_override_key(key): scheme for key, scheme in arguments.override}
    options["dynamic_shapes"] = dict(arguments.dynamic_shapes) or None
    options |= {name: (spec := getattr(arguments, name)) and load_callable(spec) for name in ("inputs", "metric")}
    if "." in arguments.target:  # a user's own, as FILE.py:NAME or package.module:NAME
        options["target"] = load_target(arguments.target)
    options["passes"] = [load_pass(spec) if ":" in spec else spec for spec in arguments.passes]
    return options | {
        "submodules": list(map(_override_key, arguments.submodule)) or None,
        "outputs": arguments.counted_output,
        "pixels": arguments.pixels,
        "integer_outputs": arguments.integer_outputs,
    }


def _outputs(arguments: argparse.Namespace, file_format: str, parts: Collection[str]) -> list[Path]:
    """Every file that the command may write."""
    from fxq.onnx.side_files import SUFFIXES  # importing the ONNX libraries takes seconds

    def each(path: Path) -> list[Path]:
        return [_for_part(path, part) for part in parts] or [path]

    graphs, saved = each(arguments.output), each(arguments.save) if arguments.save else []
    described = [graph.with_suffix(suffix) for graph in graphs for suffix in SUFFIXES.get(file_format, ())]
    return [*graphs, *saved, *described, *(graph.with_name(f"{graph.name}.data") for graph in graphs)]


def _override_key(text: str) -> str | type:
    if not text.startswith(("nn.", "torch.nn.")):
        return text
    name = text.rpartition(".")[2]
    if not isinstance(found := getattr(nn, name, None), type):
        raise FxqError(f"torch.nn has no module type {name!r}. {suggest(name, dir(nn))}")
    return found


def _for_part(path: Path, part: str) -> Path:
    return path.with_name(f"{path.stem}.{part}{path.suffix}")


def _write(quantized: QuantizedModel, output: PathLike, save: Path | None, exporting: dict[str, Any]) -> None:
    if save:
        quantized.save(save)
    quantized.export(output, **exporting)
    float_size = sum(variable.value.nbytes for variable in quantized.graph.variables.values() if variable.is_parameter)
    print(quantized.summary())
    print(f"Wrote {output}: {megabytes(Path(output)):.1f} MB, from {float_size / 1e6:.1f} MB of float weights")


def _measured(quantized: QuantizedModel, output: Path, feed: Feed, exporting: dict[str, Any]) -> str:
    target = (backend := quantized._backend).target
    if output.is_dir() and generates(output) and importlib.util.find_spec("onnxruntime"):
        return str(step_through(output, quantized.graph, [next(pieces(quantized.graph, feed, 1))]))
    if output.is_dir():
        output, exporting = output / DECODER, exporting | {"format": None, "float_type": torch.float32}
    if not backend.runs_here or (exporting["format"] or target.file_format) != "qdq":
        return "Latency was not measured: the file is for another toolchain."
    if not importlib.util.find_spec(target.runtime):
        return f"Latency was not measured: install the {target.runtime!r} extra for that."
    graph = (
        with_float_interface(quantized.graph, exporting["float_type"]) if exporting["float_type"] else quantized.graph
    )
    feed = resized(graph, feed.inputs, exporting["sizes"])
    with tempfile.TemporaryDirectory() as folder:
        export_float(graph, backend, Path(folder, "float.onnx"), exporting["sizes"])
        try:
            sessions = [backend.open(path) for path in (Path(folder, "float.onnx"), output)]
            before, after = latencies(sessions, feed.inputs)
        except Exception as error:  # a runtime's errors share no base class
            raise FxqError(f"{output} was written, but {target.runtime} cannot run it: {first_line(error)}.") from error
    verdict = f"{before / after:.1f} times as fast" if after < before else "no faster"
    shape = list(feed.inputs[0].shape)
    return f"Latency in {target.runtime} for {shape}: {after:.1f} ms, float {before:.1f} ms ({verdict})"
