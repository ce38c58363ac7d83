"""Writing a file, one tensor at a time."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxq._support.extras import require
from fxq._support.memory import slices_at_once
from fxq.backends.gguf.architectures import Decoder
from fxq.backends.gguf.blocks import TYPE_NAMES, pack
from fxq.checkpoints.tensors import Checkpoint, ModelTensor
from fxq.errors import FxqError

_FOR_IMAGES = ("model.vision_tower.", "model.multi_modal_projector.")  # of the larger Gemmas. A file is for text


def write_gguf(path: Path, checkpoint: Checkpoint, metadata: Mapping[str, Any]) -> None:
    gguf, decoder = require("gguf", "gguf"), Decoder(checkpoint.model)
    tensors = _renamed(checkpoint, decoder) | {name: ModelTensor(one) for name, one in decoder.rope_factors.items()}
    types, values_by_type = {name: _type_name(name, tensor) for name, tensor in tensors.items()}, Counter[str]()
    with contextlib.closing(gguf.GGUFWriter(path, decoder.architecture.name)) as writer:
        for name, tensor in tensors.items():
            kind = gguf.GGMLQuantizationType[types[name]]
            shape = gguf.quant_shape_to_byte_shape(tuple(tensor.shape), kind)
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
            values_by_type[types[name]] += tensor.shape.numel() * (name.startswith("blk.") and len(shape) == 2)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{values_by_type.most_common(1)[0][0]}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        write_metadata(writer, metadata)
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            writer.write_tensor_data(_stored(name, tensor, decoder).numpy())


def write_metadata(writer: Any, metadata: Mapping[str, Any]) -> None:
    types = require("gguf", "gguf").GGUFValueType
    for key, value in metadata.items():
        writer.add_key_value(key, value, types.UINT32 if type(value) is int else types.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()


def _renamed(checkpoint: Checkpoint, decoder: Decoder) -> dict[str, ModelTensor]:
    gguf = require("gguf", "gguf")
    [architecture] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == decoder.architecture.name)
    names = gguf.get_tensor_name_map(architecture, checkpoint.model.config.get_text_config().num_hidden_layers)
    tensors = {}
    for path, tensor in checkpoint.tensors.items():
        if path.startswith(_FOR_IMAGES):
            continue
        if (name := names.get_name(path.replace(".language_model", ""), try_suffixes=(".weight", ".bias"))) is None:
            raise FxqError(f"llama.cpp has no place for {path}. Quantize the model as transformers defines it.")
        tensors[name] = tensor
    return tensors


def _type_name(name: str, tensor: ModelTensor) -> str:
    if not tensor.quantizer:
        return "F16" if len(tensor.shape) == 2 else "F32"
    if (format := tensor.quantizer.format) not in TYPE_NAMES:
        raise FxqError(f"GGUF has no type for {name}, which is {format}. Quantize again, with target='llama.cpp'.")
    return TYPE_NAMES[format]


def _stored(name: str, tensor: ModelTensor, decoder: Decoder) -> Tensor:
    """Its bytes."""
    if len(tensor.shape) == 1:
        return decoder.vector(name, tensor.values()).view(torch.uint8)
    if quantizer := tensor.quantizer:
        sources = (codes := tensor.codes()), quantizer.scale.cpu(), quantizer.zero_point.cpu()
        parts = zip(*(source.split(slices_at_once(codes)) for source in sources), strict=True)
        rows = torch.cat([pack(quantizer.format, *part) for part in parts])
    else:
        rows = tensor.values().half().contiguous().view(torch.uint8)
    return rows[decoder.row_order(name, len(rows))]
