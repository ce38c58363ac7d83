"""The way out for any back end: write into a scratch place, open, compare, and only then rename."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fxq._support.files import PathLike, names_folder, replacing, replacing_folder
from fxq._support.memory import collect_garbage, collecting_quickly
from fxq._support.precision import without_autocast
from fxq._support.threads import exclusively
from fxq.backends.ncnn import Ncnn
from fxq.capture.skeleton import Skeleton
from fxq.errors import FxqError, NotRunWarning, suggest, warn
from fxq.execution.artifacts import Artifact
from fxq.ir.graph import Graph
from fxq.ir.pruning import with_outputs
from fxq.onnx.backend import OnnxBackend
from fxq.planning.backend import Backend

_OUTPUTS = "outputs"  # the one option that no `write` sees: it is given a graph with only those
# A `write` with such a parameter is given the user's model, or the path that its scratch is to replace.
_SKELETON, _DESTINATION = _PRIVATE = "_skeleton", "_destination"


@exclusively()
@without_autocast()
def export(
    backend: Backend,
    snapshot: Callable[[bool], tuple[Graph, Skeleton | None]],
    path: PathLike,
    options: Mapping[str, Any],
    *,
    check: bool,
) -> None:
    """`snapshot` gives the graph and, if asked for it, the skeleton."""
    options = {name: value for name, value in options.items() if value is not None}
    output_files(backend, path, options)
    writer = _writer_for(backend, path, options)
    wanted = inspect.signature(writer.write).parameters.keys() & _PRIVATE
    whole, skeleton = snapshot(_SKELETON in wanted)
    graph = with_outputs(whole, options.pop(_OUTPUTS, None))
    if graph is not whole and skeleton and skeleton.generation is not None:
        raise FxqError(f"The runtime of a model that generates settles its outputs. Leave out {_OUTPUTS}=.")
    private, is_folder = {_SKELETON: skeleton, _DESTINATION: Path(path)}, writer._writes_folder or names_folder(path)
    place = replacing_folder(path) if is_folder else replacing(path, writer._side_files_of)
    with collecting_quickly(beside=graph), place as scratch:
        writer.write(graph, scratch, **options, **{name: private[name] for name in wanted})
        if not (scratch.is_file() or any(scratch.glob("*"))):
            raise FxqError(
                f"The back end {writer.name!r} wrote nothing. Make `write` create the path that it is given."
            )
        collect_garbage(beside=graph)
        not_run = artifact_of(backend, graph, scratch, options).check() if check else None
    if not_run:
        warn(f"{path} was written, but not compared with the simulation: {not_run}.", NotRunWarning)


def output_files(backend: Backend, path: PathLike, options: Mapping[str, Any]) -> list[Path]:
    """Those that `export` may write, as far as they are known. Refuses options that do not fit."""
    writer = _writer_for(backend, path, options)
    if names_folder(path) and writer._file_format and not writer._writes_folder:
        raise FxqError(f"Cannot write {path}: it is a folder, and the target {writer.name!r} writes a file. Name one.")
    options = {name: value for name, value in options.items() if name != _OUTPUTS}
    files, signature = writer._output_files(Path(path), options), inspect.signature(writer.write)
    try:
        signature.bind(None, path, **options, **dict.fromkeys(signature.parameters.keys() & _PRIVATE))
    except TypeError as error:
        valid = [name for name in list(signature.parameters)[2:] if name not in _PRIVATE] + [_OUTPUTS]
        unknown = next((name for name in options if name not in valid), None)
        cause = f"takes no option {unknown!r}. {suggest(unknown, valid)}" if unknown else f"cannot export: {error}."
        raise FxqError(f"The target {writer.name!r} {cause}") from None
    return files


def artifact_of(backend: Backend, graph: Graph, path: PathLike, options: Mapping[str, Any] | None = None) -> Artifact:
    """`options` are those that it was written with, if they are known."""
    writer, graph = _writer_for(backend, path, options or {}), with_outputs(graph, (options or {}).get(_OUTPUTS))
    return writer._artifact(graph, Path(path), options) or Artifact(writer, graph, Path(path))


def _writer_for(backend: Backend, path: PathLike, options: Mapping[str, Any]) -> Backend:
    """The back end itself, unless a `Target` is to go into a folder, or into ncnn's files."""
    if not isinstance(backend, OnnxBackend):
        return backend
    if names_folder(path):
        from fxq.generative.folders import FolderWriter  # importing the ONNX libraries takes seconds

        return FolderWriter(backend, Path(path))
    return Ncnn(backend.target) if options.get("format", backend._file_format) == "ncnn" else backend
