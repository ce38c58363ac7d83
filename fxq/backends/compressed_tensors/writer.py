"""A folder in transformers' own layout."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fxq.backends.compressed_tensors.architectures import Part, is_expert, published_class, stored_parts
from fxq.backends.compressed_tensors.packing import described, in_16_bits, packed
from fxq.capture.skeleton import REVISION, Skeleton
from fxq.checkpoints.tensors import Checkpoint
from fxq.ir.layers import Layer
from fxq.numerics.formats import MXFP4, NVFP4, tensor_scale_for
from fxq.planning.kernels import Operands
from fxq.planning.matching import Quantizers

EXPERTS = r"re:.*\.experts\.\d+\."  # transformers finds the experts' scheme by such a pattern
_SHARD_BYTES = 2 << 30


def write_model(
    folder: Path, checkpoint: Checkpoint, skeleton: Skeleton, fused_set: Callable[[Layer], Hashable]
) -> None:
    """All but the tokenizer."""
    parts = stored_parts(checkpoint.model)
    operands = {
        name: found
        for name, tensor in checkpoint.tensors.items()
        if tensor.layer and (found := Quantizers().operands(tensor.layer))
    }
    config = {key: value for key, value in skeleton.config.items() if key not in ("_name_or_path", REVISION)}
    config |= {
        "architectures": [published_class(checkpoint.model).__name__],
        "dtype": _float_type(skeleton, operands.values()),
        "use_cache": True,
        "quantization_config": _quantization_config(checkpoint.model, parts, operands),
    }
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", skeleton.generation)
    _write_shards(folder, _stored_tensors(checkpoint, parts, operands, fused_set))


def _float_type(skeleton: Skeleton, operands: Iterable[Operands]) -> str:
    """That in which the runtimes compute. A model in float32 may have been loaded from a checkpoint in 16 bits."""
    if any(each.weights in (NVFP4, MXFP4) for each in operands):
        return "bfloat16"  # to which compressed-tensors unpacks these
    return (skeleton.config.get("dtype") or "float32") if skeleton.dtype == "float32" else skeleton.dtype


def _quantization_config(
    model: Any, parts: Mapping[str, list[Part]], operands: Mapping[str, Operands]
) -> dict[str, Any]:
    def names(path: str) -> list[str]:
        """transformers goes by its own path of a module, and vLLM by that in the files."""
        if is_expert(path):
            return [EXPERTS]
        return [path, *(part.name.removesuffix(".weight") for part in parts[f"{path}.weight"])]

    targets, ignored = defaultdict[Operands, list[str]](list), list[str]()
    for path, module in model.named_modules():
        if (name := f"{path}.weight") in operands:
            targets[operands[name]] += names(path)
        elif name in parts and module.weight.dim() == 2 and not isinstance(module, nn.Embedding):
            ignored += names(path)
    # vLLM tries a class before the parts of a fused layer, so beside a class no name would count.
    is_uniform = len(targets) == 1 and not any(EXPERTS in paths for paths in targets.values())
    groups = [
        described(each) | {"targets": ["Linear"] if is_uniform else list(dict.fromkeys(paths))}
        for each, paths in targets.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(dict.fromkeys(ignored)),
    }


def _stored_tensors(
    checkpoint: Checkpoint,
    parts: Mapping[str, list[Part]],
    operands: Mapping[str, Operands],
    fused_set: Callable[[Layer], Hashable],
) -> Iterator[tuple[str, Tensor]]:
    peaks = defaultdict(list)
    for tensor in checkpoint.tensors.values():
        if tensor.layer and tensor.quantizer and tensor.quantizer.format.tensor_scale:
            peaks[fused_set(tensor.layer)].append(tensor.quantizer.scale.amax().cpu())
    tensor_scales = {key: tensor_scale_for(NVFP4, torch.stack(scales)) for key, scales in peaks.items()}
    for name, tensor in checkpoint.tensors.items():
        for stored, rows in parts[name]:
            if tensor.layer and name in operands:
                tensors = packed(tensor, rows, operands[name], tensor_scales.get(fused_set(tensor.layer)))
                yield from ((stored.removesuffix("weight") + suffix, value) for suffix, value in tensors.items())
            elif (values := tensor.values()).dim() == 2 and values.is_floating_point():
                yield stored, in_16_bits(values[rows])
            else:
                yield stored, values.clone()


def _write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Only one is in memory at a time."""
    shards, shard, sizes = list[list[str]](), dict[str, Tensor](), [0]

    def flush() -> None:
        safetensors.torch.save_file(shard, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(shard))
        shard.clear()
        sizes.append(0)

    for name, tensor in tensors:
        if shard and sizes[-1] + tensor.nbytes > _SHARD_BYTES:
            flush()
        shard[name] = tensor.contiguous()
        sizes[-1] += tensor.nbytes
    flush()
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for index, file in enumerate(files):
        (folder / str(index)).rename(folder / (file if len(files) > 1 else "model.safetensors"))
    if len(files) > 1:
        homes = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        contents = {"metadata": {"total_size": sum(sizes)}, "weight_map": homes}
        _write_json(folder / "model.safetensors.index.json", contents)


def _write_json(path: Path, data: object) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")
