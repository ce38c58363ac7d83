"""The configurations beside the ONNX files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from fxq.capture.skeleton import REVISION, Skeleton
from fxq.generative.caches import PAST, PRESENT, context_length
from fxq.generative.states import is_state
from fxq.generative.stepping import DECODER
from fxq.generative.tokenizers import end_tokens

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
_NO_PADDING = -1  # equals no token, yet a table can look it up
_PADDED_LOGITS = "logits_with_end"


def write_json(path: Path, data: object) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")


def write_configs(folder: Path, skeleton: Skeleton) -> None:
    config = {key: value for key, value in skeleton.config.items() if key not in ("_name_or_path", REVISION)}
    config |= {"architectures": [skeleton.name.rpartition(":")[2]], "dtype": "float32"}
    write_json(folder / "config.json", config | ({} if skeleton.generation is None else {"use_cache": True}))
    if skeleton.generation is not None:
        write_json(folder / "generation_config.json", skeleton.generation)


def prepare_for_genai(model: ir.Model, config: Any, generation: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns what onnxruntime-genai reads. None where a layer's keys and values differ, which it cannot describe."""
    names, text = [str(value.name) for value in model.graph.inputs], config.get_text_config()
    past: list[Any] = [value for value in model.graph.inputs if str(value.name).startswith(PAST)]
    roles = dict.fromkeys(value.name.rpartition(".")[2] for value in past)
    of_attention = [value for value in past if not is_state(value.name)]
    shapes = [(value.shape[1], value.shape[3]) for value in of_attention]
    if shapes[::2] != shapes[1::2]:
        return None
    # Where layers differ, it reads each one's shape from the file.
    (heads, width), context = next(iter(shapes), (1, 1)), context_length(config)
    logits: Any = model.graph.outputs[0]
    ends = end_tokens(generation, logits.shape[2])
    tokens = {name: generation.get(name, getattr(text, name, None)) for name in ("bos_token_id", "pad_token_id")}
    tokens = {"pad_token_id": ends[0] if ends else _NO_PADDING} | {
        name: token for name, token in tokens.items() if token is not None
    }
    if not ends:
        ends, logits = [logits.shape[2]], _add_impossible_token(model.graph, logits)
    inputs = {name: name for name in names if not name.startswith(PAST)}
    decoder = {
        "filename": DECODER,
        "session_options": {"provider_options": []},
        "hidden_size": text.hidden_size,
        "head_size": width,
        "num_attention_heads": getattr(text, "num_attention_heads", heads),
        "num_key_value_heads": heads,
        "num_hidden_layers": len(shapes) // 2,
        "inputs": inputs | {f"past_{role}_names": f"{PAST}.%d.{role}" for role in roles},
        "outputs": {"logits": logits.name} | {f"present_{role}_names": f"{PRESENT}.%d.{role}" for role in roles},
    }
    # The fused kernel can write the present into the past's own memory. A state is read whole before it is written.
    is_in_place = all(map(_may_be_overwritten, of_attention))
    return {
        "model": {
            "type": "decoder",
            "vocab_size": logits.shape[2],
            "context_length": context,
            **tokens,
            "eos_token_id": ends[0] if len(ends) == 1 else ends,
            "decoder": decoder,
        },
        "search": {"max_length": context, "past_present_share_buffer": is_in_place}
        | {name: generation[name] for name in _SAMPLING if generation.get(name) is not None},
    }


def _add_impossible_token(graph: ir.Graph, logits: Any) -> ir.Value:
    """onnxruntime-genai insists on an end token. So it reads a further output, with one more that is never chosen."""
    operands = {"pads": np.array([0, 0, 0, 0, 0, 1]), "score": np.array(np.finfo(np.float32).min)}
    constants = [ir.node("Constant", [], {"value": ir.tensor(array)}) for array in operands.values()]
    for name, node in zip(operands, constants, strict=True):
        node.outputs[0].name = f"{_PADDED_LOGITS}_{name}"
    padded = ir.val(_PADDED_LOGITS, logits.dtype, [*logits.shape[:2], logits.shape[2] + 1])
    graph.extend([*constants, ir.node("Pad", [logits, *(node.outputs[0] for node in constants)], outputs=[padded])])
    graph.outputs.append(padded)
    return padded


def _may_be_overwritten(past: ir.Value) -> bool:
    """A shared buffer is as long as it may ever get. A second kernel would copy all of it, for each token."""
    nodes = (use.node for use in past.uses())
    readers = [node.op_type for node in nodes if node.op_type != "Shape" or node.attributes.get_int("end", 0) != 1]
    return readers == ["GroupQueryAttention"]
