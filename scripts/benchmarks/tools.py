"""From a workload's nn.Module to an ONNX file, by each tool."""

import importlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxscript  # noqa: F401  (so that no tool's time includes importing it)
import torch
from torch import nn

import fxq
from benchmarks.workloads import Workload
from fxq.backends.openvino.session import import_openvino

Tool = Callable[[Workload, Path], object]

PEERS = ("onnxruntime", "nncf", "torchao")
_MODULES = {"onnxruntime": "onnxruntime.quantization", "nncf": "nncf", "torchao": "torchao.quantization.pt2e"}


def tool_named(spec: str) -> Tool:
    name, _, options = spec.partition(":")
    if name == "fxq":
        pairs = (option.split("=") for option in options.split(",") if option)
        return partial(_fxq, **{key: int(value) if value.isdecimal() else value for key, value in pairs})
    if name == "nncf":
        import_openvino()
    if name in _MODULES:
        importlib.import_module(_MODULES[name])
    return {"float": _float, "onnxruntime": _onnxruntime, "nncf": _nncf, "torchao": _torchao}[name]


def _fxq(work: Workload, path: Path, **options: object) -> fxq.QuantizedModel:
    quantized = fxq.quantize(work.model, work.calibration, progress=False, **options)
    quantized.export(path)
    return quantized


def _dynamic_batch(work: Workload) -> tuple[dict[int, object], ...]:
    return tuple({0: torch.export.Dim.DYNAMIC} for _ in work.calibration[0])


def _float(work: Workload, path: Path, model: nn.Module | None = None) -> list[dict[str, object]]:
    """Returns the calibration batches as that file's inputs."""
    names = [f"input{index}" for index in range(len(work.calibration[0]))]
    options = {"input_names": names, "dynamic_shapes": _dynamic_batch(work), "external_data": False, "verbose": False}
    torch.onnx.export(model or work.model, work.calibration[0], path, **options)
    return [{name: tensor.numpy() for name, tensor in zip(names, batch, strict=True)} for batch in work.calibration]


def _is_transformer(work: Workload) -> bool:
    return any(isinstance(module, nn.LayerNorm) for module in work.model.modules())


def _saturates() -> bool:
    """Without VNNI, each peer gets the 7-bit weights or activations that its manual asks for."""
    return "avx2" in (flags := Path("/proc/cpuinfo").read_text()) and "vnni" not in flags


def _onnxruntime(work: Workload, path: Path) -> None:
    """As an expert sets it: per-channel weights, uint8 activations, and only the products of a transformer."""
    from onnxruntime import quantization

    batches = iter(_float(work, path))
    quantization.quant_pre_process(path, prepared := path.with_suffix(".prepared.onnx"))
    quantization.quantize_static(
        prepared,
        path,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        per_channel=True,
        reduce_range=_saturates(),
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["Conv", "MatMul", "Gemm"] if _is_transformer(work) else None,
    )


def _nncf(work: Workload, path: Path) -> None:
    import nncf

    batches, kind = nncf.Dataset(_float(work, path)), nncf.ModelType.TRANSFORMER if _is_transformer(work) else None
    options = {"subset_size": len(work.calibration), "model_type": kind}
    if _saturates():
        options["advanced_parameters"] = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    onnx.save(nncf.quantize(onnx.load(path), batches, **options), path)


def torchao_quantizer(**options: bool) -> object:
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    return x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(**options))


def _torchao(work: Workload, path: Path) -> None:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    program = torch.export.export(work.model, work.calibration[0], dynamic_shapes=_dynamic_batch(work))
    module = program.module()
    module.graph.eliminate_dead_code()  # the quantizer fails on layers whose result is unused, such as BERT's pooler
    observed = prepare_pt2e(module, torchao_quantizer(reduce_range=_saturates()))
    with torch.no_grad():
        for batch in work.calibration:
            observed(*batch)
    _float(work, path, convert_pt2e(observed))
