"""Writing a transformers model as a folder that other libraries load."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fxq.calibration.calibrator import activation_quantizer_nodes
from fxq.capture.skeleton import Skeleton
from fxq.errors import FolderWarning, FxqError, check_choice, warn
from fxq.execution.artifacts import Session
from fxq.execution.probes import first_probes
from fxq.generative import norms
from fxq.generative.artifact import SteppedFolder
from fxq.generative.attention import with_fused_attention
from fxq.generative.caches import context_length, decoder_graph, encoder_graph
from fxq.generative.compacting import compact
from fxq.generative.configs import prepare_for_genai, write_configs, write_json
from fxq.generative.files import build, ignore_past_at_first_step
from fxq.generative.stand_ins import StandIns
from fxq.generative.stepping import DECODER, ENCODER, SECOND_HALF, Stepper, generates
from fxq.generative.tokenizers import write_tokenizer
from fxq.ir.graph import Graph
from fxq.modules.replacing import MisfitError, with_quantized_layers
from fxq.onnx import opsets
from fxq.onnx.backend import DEFAULT_OPSET, OnnxBackend
from fxq.onnx.onnx_model import save_model
from fxq.planning.backend import Backend
from fxq.rewrite.engine import normalize

_FORMATS = ("qdq", "standard")
_MOST_EMBEDDED_BYTES = 256 << 20  # writing protobuf takes two more copies of what it holds


class FolderWriter(Backend):
    """The way out of an ONNX back end into the folder `destination`."""

    def __init__(self, backend: OnnxBackend, destination: Path) -> None:
        self.name, self.kernels, self._backend, self._destination = backend.name, backend.kernels, backend, destination

    def write(  # type: ignore[override]
        self,
        graph: Graph,
        path: Path,
        *,
        _skeleton: Skeleton | None,
        format: str | None = None,
        opset: int = DEFAULT_OPSET,
        sizes: Mapping[str, int] | None = None,
        float_type: torch.dtype | None = None,
        tokenizer: Any = None,
    ) -> None:
        if (skeleton := _skeleton) is None:
            raise FxqError(
                f"Cannot write {self._destination}: it is a folder, which takes a whole transformers model. "
                "Name a file."
            )
        if sizes or float_type not in (None, torch.float32):
            raise FxqError("A folder's model has dynamic axes and float32 ends. Leave out sizes and float_type.")
        opsets.check_opset(graph, opset, has_qdq=True)
        is_standard = format == "standard" or not self._backend.runs_in_onnxruntime
        backend = self._backend.in_standard_operators(graph) if is_standard else self._backend
        has_tokens = skeleton.generation is not None or "input_ids" in graph.inputs
        write_configs(path, skeleton)
        write_tokenizer(path, self._destination, skeleton, tokenizer, has_tokens=has_tokens)
        if skeleton.generation is None:
            backend.write(graph, path / DECODER, opset=opset, float_type=torch.float32)
        else:
            with torch.no_grad():
                _write_with_cache(path, graph._on_cpu(), skeleton, backend, opset, is_standard=is_standard)

    def open(self, path: Path) -> Session:
        return Stepper(path) if generates(path) else self._backend.open(path / DECODER)

    def _output_files(self, path: Path, options: Mapping[str, Any]) -> list[Path]:
        check_choice("format for a folder", options.get("format") or "qdq", _FORMATS)
        if self._backend.target.static_graph or self._backend.target.file_format != "qdq":
            raise FxqError(
                f"The libraries that load a folder do not run the target {self.name!r}. Name a file instead."
            )
        return []

    def _artifact(self, graph: Graph, path: Path, options: Mapping[str, Any] | None) -> Any:
        return (
            SteppedFolder(self, graph, path)
            if generates(path)
            else self._backend._artifact(graph, path / DECODER, options)
        )


def _write_with_cache(
    folder: Path, graph: Graph, skeleton: Skeleton, backend: OnnxBackend, opset: int, *, is_standard: bool
) -> None:
    stand_ins, plan = StandIns(), backend._plan_for(graph)
    try:
        # Spelled out, attention shows all that it does. A fused one may drop a soft cap.
        model: Any = with_quantized_layers(skeleton, graph, stand_ins, attn_implementation="eager")
    except MisfitError as misfit:
        way_out = (
            "Try a scheme for weights alone, such as 'w8', or export" if activation_quantizer_nodes(graph) else "Export"
        )
        raise FxqError(
            f"{graph.name} cannot be given a key-value cache: {misfit}. {way_out} it as one file, which takes whole "
            "sequences."
        ) from misfit
    is_alone = not model.config.is_encoder_decoder
    graphs = {DECODER if is_alone else SECOND_HALF: decoder_graph(model, for_genai=is_alone and not is_standard)}
    if not is_alone:
        graphs[ENCODER] = encoder_graph(model, dict(zip(graph.inputs, next(first_probes(graph)).inputs, strict=True)))
    for name, part in graphs.items():
        part.name = graph.name
        if not is_standard:
            normalize(part, rules=norms.RULES)
            part = with_fused_attention(part, context_length(model.config)) if is_alone else part
        compact(built := build(part, stand_ins.markers, plan, opset))
        if name == SECOND_HALF:
            ignore_past_at_first_step(built.graph, model.config)
        if is_alone and (config := prepare_for_genai(built, model.config, skeleton.generation or {})):
            write_json(folder / "genai_config.json", config)
        elif is_alone:
            warn(
                "Its keys and values differ in shape, so onnxruntime-genai cannot run this folder. ONNX Runtime can.",
                FolderWarning,
            )
        save_model(built, folder / name, _MOST_EMBEDDED_BYTES)
