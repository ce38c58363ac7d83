"""Writing a transformers model as a folder that other libraries load."""

import importlib.util
from pathlib import Path
from typing import Any

import torch

from fxq._support.files import PathLike, replacing_folder
from fxq._support.precision import without_autocast
from fxq._support.threads import exclusively
from fxq.calibration.calibrator import activation_sites
from fxq.capture.skeleton import Skeleton
from fxq.errors import FolderWarning, FxqError, NotRunWarning, check_choice, warn
from fxq.generative import norms
from fxq.generative.attention import with_fused_attention
from fxq.generative.caches import context_length, decoder_graph, encoder_graph
from fxq.generative.checking import step_through
from fxq.generative.compacting import compact
from fxq.generative.configs import prepare_for_genai, write_configs, write_json
from fxq.generative.files import build
from fxq.generative.stand_ins import StandIns
from fxq.generative.stepping import DECODER, ENCODER, SECOND_HALF
from fxq.generative.tokenizers import write_tokenizer
from fxq.ir.graph import Graph
from fxq.modules.replacing import MisfitError, with_quantized_layers
from fxq.onnx import opsets
from fxq.onnx.backend import OnnxBackend
from fxq.onnx.onnx_file import in_standard_operators, write_onnx
from fxq.onnx.onnx_model import save_model
from fxq.onnx.probes import first_probes
from fxq.rewrite.engine import normalize

FOLDER_FORMATS = ("qdq", "standard")
_MOST_EMBEDDED_BYTES = 256 << 20  # writing protobuf takes two more copies of what it holds
_CHECKED_TOKENS = 24


@exclusively()
@without_autocast()
def write_folder(
    graph: Graph,
    skeleton: Skeleton,
    backend: OnnxBackend,
    path: PathLike,
    *,
    tokenizer: Any,
    format: str,
    opset: int,
    check: bool,
) -> None:
    check_choice("format for a folder", format, FOLDER_FORMATS)
    opsets.check_opset(graph, opset, has_qdq=True)
    if backend.target.static_graph or backend.target.file_format != "qdq":
        raise FxqError(f"The libraries that load a folder do not run the target {backend.name!r}. Name a file instead.")
    is_standard = format == "standard" or backend.target.runtime != "onnxruntime"
    backend = in_standard_operators(graph, backend) if is_standard else backend
    has_tokens = skeleton.generation is not None or "input_ids" in graph.inputs
    with replacing_folder(path) as scratch, torch.no_grad():
        write_configs(scratch, skeleton)
        write_tokenizer(scratch, Path(path), skeleton, tokenizer, has_tokens=has_tokens)
        if skeleton.generation is None:
            write_onnx(graph, backend, scratch / DECODER, opset=opset, float_type=torch.float32, check=check)
            return
        _write_with_cache(scratch, graph._on_cpu(), skeleton, backend, opset, is_standard=is_standard)
        can_run = importlib.util.find_spec("onnxruntime") is not None
        if (
            check
            and can_run
            and (found := step_through(scratch, graph, [next(first_probes(graph))], _CHECKED_TOKENS)).is_wrong
        ):
            raise FxqError(
                f"Stepped through its cache, the model would be {found.error.sqnr:.1f} dB from float, where "
                f"{found.simulated_sqnr:.1f} are simulated. Nothing was written. Try format='standard', or a scheme "
                "for weights alone. To keep the folder anyway, pass check=False."
            )
    if check and not can_run:
        warn(f"{path} was written, but not run: install the 'onnxruntime' extra for that.", NotRunWarning)


def _write_with_cache(
    folder: Path, graph: Graph, skeleton: Skeleton, backend: OnnxBackend, opset: int, *, is_standard: bool
) -> None:
    stand_ins, plan = StandIns(), backend._plan_for(graph)
    try:
        # Spelled out, attention shows all that it does. A fused one may drop a soft cap.
        model: Any = with_quantized_layers(skeleton, graph, stand_ins, attn_implementation="eager")
    except MisfitError as misfit:
        way_out = "Try a scheme for weights alone, such as 'w8', or export" if activation_sites(graph) else "Export"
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
        if is_alone and (config := prepare_for_genai(built, model.config, skeleton.generation or {})):
            write_json(folder / "genai_config.json", config)
        elif is_alone:
            warn(
                "The layers' caches differ in heads, so onnxruntime-genai cannot run this folder. ONNX Runtime can.",
                FolderWarning,
            )
        save_model(built, folder / name, _MOST_EMBEDDED_BYTES)
