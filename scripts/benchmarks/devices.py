"""Files for phones: on Qualcomm's simulator of its NPU, and in ncnn."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

import fxq
from benchmarks.measuring import sqnr
from benchmarks.workloads import WORKLOADS, Batch, Workload
from fxq.api.targets import BACKENDS


def singly(batches: list[Batch]) -> list[Batch]:
    return [row for batch in batches for row in zip(*(tensor.split(1) for tensor in batch), strict=True)]


def _by_fxq(work: Workload, path: Path, target: str, scheme: str) -> None:
    quantized = fxq.quantize(work.model, work.calibration, target=target, scheme=scheme, progress=False)
    quantized.export(path, sizes={"batch": 1})


def _by_onnxruntime(work: Workload, path: Path, target: str, scheme: str) -> None:
    """Its own recipe for this NPU, with a scale for each channel."""
    from onnxruntime.quantization import QuantType, quantize
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config, qnn_preprocess_model

    samples, plain, prepared = singly(work.calibration), path.with_name("float.onnx"), path.with_name("prepared.onnx")
    names = [f"input{index}" for index in range(len(samples[0]))]
    torch.onnx.export(work.model, samples[0], plain, input_names=names, external_data=False, verbose=False)
    source = prepared if qnn_preprocess_model(plain, prepared) else plain
    batches = ({name: tensor.numpy() for name, tensor in zip(names, row, strict=True)} for row in samples)
    config = get_qnn_qdq_config(
        source,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        activation_type=QuantType.QUInt16 if scheme.endswith("a16") else QuantType.QUInt8,
        weight_type=QuantType.QInt4 if scheme.startswith("w4") else QuantType.QInt8,
        per_channel=True,
    )
    quantize(source, path, config)


@torch.no_grad()
def on_npu(data: Path, names: list[str], target: str, scheme: str, samples: int) -> None:
    """fxq beside ONNX Runtime's recipe, on the simulator of Qualcomm's NPU."""
    for name in names:
        work = WORKLOADS[name](data)
        rows = singly(work.evaluation)[:samples]
        reference = [work.model(*row) for row in rows]
        for tool, write in (("fxq", _by_fxq), ("onnxruntime", _by_onnxruntime)):
            with tempfile.TemporaryDirectory() as folder:
                write(work, path := Path(folder, "model.onnx"), target, scheme)
                try:
                    run = BACKENDS[target].open(path)
                    result = f"{sqnr(reference, [run(row)[0] for row in rows]):.1f} dB, {len(run.fallbacks())} on CPU"
                except fxq.FxqError as error:
                    result = str(error)
            print(f"{name}, {scheme}, {tool}: {result}", flush=True)


def in_ncnn(data: Path, names: list[str]) -> None:
    """SQNR and latency in ncnn, beside the float model there."""
    for name in names:
        work = WORKLOADS[name](data)
        quantized = fxq.quantize(work.model, work.calibration, target="ncnn", progress=False)
        with tempfile.TemporaryDirectory() as folder:
            quantized.export(path := Path(folder, "model.onnx"))
            print(f"{name}: {fxq.verify(quantized, path, work.evaluation, samples=64)}", flush=True)
