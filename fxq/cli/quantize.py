"""`fxq quantize`."""

import argparse
import itertools
import sys
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxq._support.files import PathLike, names_folder, writable_folder
from fxq._support.manifest import Manifest
from fxq.analysis.timing import beside_float, megabytes, weight_megabytes
from fxq.api.exporting import artifact_of, output_files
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
    ShapeWarning,
    SpeedWarning,
    first_line,
    suggest,
)
from fxq.execution.batches import Batch
from fxq.execution.sample import batches_from
from fxq.generative.caches import cache_shapes
from fxq.generative.stepping import DECODER, ENCODER, SECOND_HALF
from fxq.planning.backend import Backend

_SUFFIXES_IN_A_FOLDER = (".onnx", ".data", ".json", ".txt", ".jinja", ".model", ".safetensors")


def run_quantize(arguments: argparse.Namespace) -> None:
    options, exporting = _options(arguments), _export_options(arguments)
    backend = backend_for(options["target"])
    folder = (backend._writes_folder or names_folder(arguments.output)) and arguments.output
    arguments.output = Path(arguments.output)
    if folder:
        _check_folder(arguments)
    inputs = input_files(arguments.data, arguments.model)
    # Such a folder is made only when there is something to put in it, and until then holds nothing to spare.
    saves_in_new_folder = folder and not arguments.output.exists() and _saves_in_output(arguments)

    def check_files(parts: Collection[str]) -> None:
        """Every one that the command may write."""
        outputs = [_for_part(arguments.output, part) for part in parts] or [folder or arguments.output]
        files = [file for output in outputs for file in output_files(backend, output, exporting) if not folder]
        if arguments.save and not saves_in_new_folder:
            files += [_for_part(arguments.save, part) for part in parts] or [arguments.save]
        check_outputs(files, inputs, lambda file: file in outputs and _opens(backend, file))

    check_files(arguments.submodule)
    source = load_model(arguments.model, arguments.device)
    if folder and backend._holds_graph:
        _check_fits_folder(source.model, arguments.output)
    data = read_data(arguments.data, source, DataOptions.of(arguments), takes_frames=bool(arguments.pixels))
    first = next(data.batches)
    print(data, flush=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AccuracyWarning)
        quantized = quantize(source.model, itertools.chain([first], data.batches), **options)
        parts = quantized.parts if arguments.submodule else {}
        check_files(parts)
        for path, part in parts.items():
            _write(
                part,
                _for_part(arguments.output, path),
                arguments.save and _for_part(arguments.save, path),
                exporting | {"check": arguments.check},
            )
        if not parts:
            if is_published(arguments.model):
                quantized.graph.extensions["fxq.preprocessing"] = arguments.model
            if saves_in_new_folder:
                _make_folder(arguments.output)
            _write(quantized, folder or arguments.output, arguments.save, exporting | {"check": arguments.check})
            batch = next(batches_from(quantized.graph, [first], options["inputs"]))
            print(_measured(quantized, arguments.output, batch, exporting))
    for warning in caught:
        if warning.category in (AccuracyWarning, NotRunWarning, ShapeWarning, SpeedWarning, FolderWarning):
            print(f"fxq: warning: {warning.message}", file=sys.stderr)


def _check_folder(arguments: argparse.Namespace) -> None:
    if not arguments.model.startswith("hf:") or arguments.submodule or arguments.pixels:
        raise FxqError(f"Cannot write {arguments.output}: it is a folder, which takes a whole hf: model. Name a file.")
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
        for name in (
            "target",
            "scheme",
            "effort",
            "ranges",
            "steps",
            "device",
            "progress",
            "min_sqnr",
            "max_drop",
            "max_size",
        )
    }
    options["overrides"] = {_override_key(key): scheme for key, scheme in arguments.override}
    options["dynamic_shapes"] = dict(arguments.dynamic_shapes) or None
    options |= {name: (spec := getattr(arguments, name)) and load_callable(spec) for name in ("inputs", "metric")}
    options["target"] = load_target(arguments.target)
    options["passes"] = [load_pass(spec) if ":" in spec else spec for spec in arguments.passes]
    return options | {
        "submodules": list(map(_override_key, arguments.submodule)) or None,
        "outputs": arguments.counted_output or (None if arguments.submodule else arguments.keep_output),
        "pixels": arguments.pixels,
        "integer_outputs": arguments.integer_outputs,
    }


def _opens(backend: Backend, file: Path) -> bool:
    """Whether the file is one of a user's back end, whose suffix is unknown. Its `open` may not read much."""
    with suppress(Exception):
        return not backend._file_format and file.resolve().suffix != ".py" and callable(backend.open(file))
    return False


def _export_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Only those that were given, since a back end need not take them."""
    options = {"format": arguments.format, "opset": arguments.opset, "sizes": dict(arguments.size)}
    options["bounds"] = dict(arguments.bound)
    options["outputs"] = arguments.keep_output
    options["float_type"] = arguments.float_type and getattr(torch, arguments.float_type)
    return {name: value for name, value in options.items() if value}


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
    print(quantized.summary())
    in_float = weight_megabytes(quantized.graph)
    print(f"Wrote {output}: {megabytes(Path(output)):.1f} MB, from {in_float:.1f} MB of float weights")


def _measured(quantized: QuantizedModel, output: Path, batch: Batch, exporting: dict[str, Any]) -> str:
    if (artifact := artifact_of(quantized._backend, quantized.graph, output, exporting)).is_for_toolchain:
        return "Latency was not measured: the file is for another toolchain."
    try:
        session, batch = artifact.session, artifact.fitted([batch])[0]
        if artifact.most_samples:
            logits, rate = artifact.compare([batch]).errors[0], session.tokens_per_second
            how = (
                "Stepped through its cache in ONNX Runtime" if artifact.backend._holds_graph else f"In {session.title}"
            )
            return f"{how}: {logits}" + (f"; {rate:.0f} tokens a second" if rate else "")
        after, before, _ = beside_float(artifact, batch)
    except Exception as error:  # a runtime's errors share no base class
        if isinstance(error.__cause__, ModuleNotFoundError):
            return f"Latency was not measured. {error}"
        raise FxqError(f"{output} was written, but does not run: {first_line(error)}.") from error
    if after is None:
        return "Latency was not measured: the target's runtime does not run here."
    text = f"Latency in {session.title} for {list(batch.inputs[0].shape)}: {after:.1f} ms"
    if before is None:
        return text
    return f"{text}, float {before:.1f} ms ({f'{before / after:.1f} times as fast' if after < before else 'no faster'})"
