"""The files beside the ONNX ones: configurations, and the model's tokenizer or processor."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from fxq._support.extras import require
from fxq.capture.skeleton import Skeleton
from fxq.errors import FolderWarning, first_line, warn
from fxq.generative.caches import PAST, PRESENT, context_length
from fxq.generative.stepping import DECODER

_COPIED = (
    "tokenizer*.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt",
    "*piece*.model", "*.spm", "normalizer.json", "*processor_config.json", "chat_template.*",
    "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
)  # fmt: skip
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


def write_json(path: Path, data: object) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")


def write_companions(folder: Path, skeleton: Skeleton) -> None:
    config = dict(skeleton.config) | {"architectures": [skeleton.name.rpartition(":")[2]], "dtype": "float32"}
    origin = str(config.pop("_name_or_path", ""))
    write_json(folder / "config.json", config | ({} if skeleton.generation is None else {"use_cache": True}))
    if skeleton.generation is not None:
        write_json(folder / "generation_config.json", skeleton.generation)
    way_out = "Add it with its `save_pretrained`"
    try:
        copied = _companions_of(origin) if origin else {}
    except Exception as error:  # a hub's errors share no base class
        warn(
            f"The folder has no tokenizer or processor, since {origin} gave {first_line(error)}. {way_out}.",
            FolderWarning,
        )
        return
    for name, file in copied.items():
        (copy := folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    if not copied:
        warn(f"The folder has no tokenizer or processor, since none came with the model. {way_out}.", FolderWarning)


def _companions_of(origin: str) -> dict[Path, Path]:
    """Of a folder or a name on the Hub: each file, by its place there."""
    if not (source := Path(origin)).is_dir():
        source = Path(require("huggingface_hub", "transformers").snapshot_download(origin, allow_patterns=[*_COPIED]))
    return {file.relative_to(source): file for pattern in _COPIED for file in source.glob(pattern)}


def genai_config(model: ir.Model, config: Any, generation: Mapping[str, Any]) -> dict[str, Any] | None:
    """What onnxruntime-genai reads. None where the caches differ in shape, which it cannot describe."""
    names, text = [str(value.name) for value in model.graph.inputs], config.get_text_config()
    past: list[Any] = [value for value in model.graph.inputs if str(value.name).startswith(PAST)]
    if len(shapes := {(value.shape[1], value.shape[3]) for value in past}) > 1:
        return None
    [(heads, width)], context = shapes, context_length(config)
    tokens = {
        name: generation.get(name, getattr(text, name, None))
        for name in ("bos_token_id", "eos_token_id", "pad_token_id")
    }
    ends = tokens["eos_token_id"] if isinstance(tokens["eos_token_id"], list) else [tokens["eos_token_id"] or 0]
    inputs = {name: name for name in names if not name.startswith(PAST)}
    decoder = {
        "filename": DECODER,
        "session_options": {"provider_options": []},
        "hidden_size": text.hidden_size,
        "head_size": width,
        "num_attention_heads": text.num_attention_heads,
        "num_key_value_heads": heads,
        "num_hidden_layers": len(past) // 2,
        "inputs": inputs | {f"past_{role}_names": f"{PAST}.%d.{role}" for role in ("key", "value")},
        "outputs": {"logits": "logits"}
        | {f"present_{role}_names": f"{PRESENT}.%d.{role}" for role in ("key", "value")},
    }
    # The fused kernel can write the present into the past's own memory.
    is_in_place = all(_leaves_length_alone(use.node) for value in past for use in value.uses())
    return {
        "model": {
            "type": "decoder",
            "vocab_size": model.graph.outputs[0].shape[2],  # type: ignore[index]
            "context_length": context,
            **{name: ends[0] if own is None else own for name, own in tokens.items()},
            "decoder": decoder,
        },
        "search": {"max_length": context, "past_present_share_buffer": is_in_place}
        | {name: generation[name] for name in _SAMPLING if generation.get(name) is not None},
    }


def _leaves_length_alone(reader: ir.Node) -> bool:
    """A shared buffer is as long as it may ever get."""
    reads_batch_size = reader.op_type == "Shape" and reader.attributes.get_int("end", 0) == 1
    return reads_batch_size or reader.op_type == "GroupQueryAttention"
