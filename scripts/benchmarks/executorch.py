"""Files for ExecuTorch's XNNPACK delegate, beside those of its own quantizer."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.export import ExportedProgram

import fxq
from benchmarks.devices import singly
from benchmarks.measuring import over_first, sqnr
from benchmarks.workloads import WORKLOADS, Batch, Workload

_CALIBRATING, _JUDGING = 32, 128  # samples: for its own quantizer, and for the figures


def _lowered(program: ExportedProgram) -> bytes:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    config = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()], compile_config=config)
    return edge.to_executorch().buffer


def _in_float(work: Workload) -> bytes:
    return _lowered(torch.export.export(work.model, singly(work.calibration)[0]))


def _by_xnnpack_quantizer(work: Workload) -> bytes:
    """With a scale for each channel. For texts, it rounds the inputs of layers as they come."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    samples = singly(work.calibration)[:_CALIBRATING]
    is_text = not samples[0][0].is_floating_point()
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_text)
    module = torch.export.export(work.model, samples[0]).module()
    prepared = prepare_pt2e(module, xnnpack.XNNPACKQuantizer().set_global(config))
    for sample in samples:
        prepared(*sample)
    return _lowered(torch.export.export(convert_pt2e(prepared), samples[0]))


def _by_fxq(work: Workload) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        quantized = fxq.quantize(work.model, work.calibration, target="executorch", progress=False)
        quantized.export(path := Path(folder, "model.pte"), sizes={"batch": 1})
        return path.read_bytes()


def _opened(file: bytes) -> Callable[[Batch], Tensor]:
    from fxq.backends.executorch.session import runtime

    program = runtime().load_program(file)
    return lambda sample: program.load_method("forward").execute([tensor.contiguous() for tensor in sample])[0]


@torch.no_grad()
def in_executorch(data: Path, names: list[str]) -> None:
    """.pte files for one sample, over the float one"""
    for name in names:
        work = WORKLOADS[name](data)
        files = {"float": _in_float(work), "XNNPACKQuantizer": _by_xnnpack_quantizer(work), "fxq": _by_fxq(work)}
        runs, samples = {tool: _opened(file) for tool, file in files.items()}, singly(work.evaluation)[:_JUDGING]
        wanted = [work.model(*sample) for sample in samples]
        ratios = over_first(*(partial(run, samples[0]) for run in runs.values()), rounds=61)
        for tool, ratio in zip(list(runs)[1:], ratios, strict=True):
            db, size = sqnr(wanted, list(map(runs[tool], samples))), len(files[tool]) / len(files["float"])
            print(f"{name}, {tool}: {db:.1f} dB, latency {ratio:.2f}, size {size:.2f}", flush=True)
