"""Telling the side files of an earlier export from files that merely have such a name."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


def side_files_of(path: Path) -> list[Path]:
    """Those beside `path` that hold the tensors, or describe the quantization, of the graph that fxq wrote there."""
    tests: dict[Path, Callable[[Path, Any], bool]] = {
        path.with_name(f"{path.name}.data"): _holds_tensors,
        path.with_suffix(".encodings"): _holds_encodings,
        path.with_suffix(".table"): _holds_table,
        **dict.fromkeys(map(path.with_suffix, (".param", ".bin")), _has_stated_hash),
    }
    candidates = [file for file in tests if file != path and file.is_file()]
    graph = _exported_graph(path) if candidates else None
    return [file for file in candidates if graph is not None and _passes(tests[file], file, graph)]


def _exported_graph(path: Path) -> Any:
    import onnx  # which takes a while
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (OSError, DecodeError):
        return None
    return model.graph if model.producer_name == "fxq" else None


def _passes(test: Callable[[Path, Any], bool], file: Path, graph: Any) -> bool:
    try:
        return test(file, graph)
    except (OSError, ValueError, LookupError, TypeError):  # then it is some other kind of file
        return False


def _holds_tensors(file: Path, graph: Any) -> bool:
    entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
    return any(entry.key == "location" and entry.value == file.name for entry in entries)


def _holds_encodings(file: Path, graph: Any) -> bool:
    document = json.loads(file.read_bytes())
    names = {entry["name"] for kind in ("activation_encodings", "param_encodings") for entry in document[kind]}
    return _is_float(graph) and names == {annotation.tensor_name for annotation in graph.quantization_annotation}


def _has_stated_hash(file: Path, graph: Any) -> bool:
    stated = {entry.key: entry.value for entry in graph.metadata_props}
    return stated[f"sha256{file.suffix}"] == hashlib.sha256(file.read_bytes()).hexdigest()


def _holds_table(file: Path, graph: Any) -> bool:
    if any(entry.key == "sha256.table" for entry in graph.metadata_props):
        return _has_stated_hash(file, graph)
    # Earlier releases named its rows after the graph's nodes.
    names = {row.split()[0].removesuffix("_param_0") for row in file.read_text(encoding="utf-8").splitlines()}
    return _is_float(graph) and bool(names) and names <= {node.name for node in graph.node}


def _is_float(graph: Any) -> bool:
    """With its quantization in annotations alone. A graph with Q/DQ nodes was written without such a side file."""
    return bool(graph.quantization_annotation) and all(node.op_type != "DequantizeLinear" for node in graph.node)
