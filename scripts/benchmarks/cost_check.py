"""A runtime's fitted costs, beside its timings and its profile of networks that the fit has not seen."""

import json
import statistics
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import torch
from torch import Tensor

import fxq
from benchmarks.costs import opened
from benchmarks.measuring import over_first
from fxq.api.targets import BACKENDS
from fxq.ir.graph import Graph
from fxq.planning.costs import float_time, planned_time, planned_work

NETWORKS = "resnet26", "mobilenetv2_100", "regnety_004", "convnext_atto", "mobilenetv3_large_100", "efficientnet_b1"
_EXAMPLE, _BATCH, _RUNS = 2, 8, 5
# Each group's words in the profile's node types, and in the names of fxq's costs.
_GROUPS = {
    "conversions": (("Quantize", "quantize", "Transpose", "Reorder"), ("conversion", "copy")),
    "layers": (("Conv", "Gemm", "MatMul"), ("dense", "pointwise", "depthwise", "grouped", "pixels", "linear", "scal")),
    "pools": (("Pool", "Reduce"), ("pool", "reduction")),
    "norms": (("Normalization", "Softmax"), ("norm",)),
}
Files = dict[str, tuple[Graph, Path]]


def exported(name: str, target: str, folder: Path) -> Files:
    """With random weights. Its norms see one batch first, or the activations would die away into slow denormals."""
    import timm

    model, example = timm.create_model(name), torch.randn(_EXAMPLE, 3, 224, 224)
    torch.optim.swa_utils.update_bn([example], model)
    fxq.normalize(traced := fxq.trace(model.eval(), example))
    fxq.stages.place(quantized := traced.copy(), target=target)
    fxq.stages.calibrate(quantized, [example])
    files = {"float": (traced, folder / f"{name}.onnx"), "integer": (quantized, folder / f"{name}-{target}.onnx")}
    for graph, path in files.values():
        fxq.QuantizedModel(graph, target=target).export(path, check=False)
    return files


def profiled(path: Path, batch: Tensor) -> Counter[str]:
    """Nanoseconds in ONNX Runtime's own profile, by group."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = torch.get_num_threads(), True
    options.profile_file_prefix = str(path.with_suffix(""))
    session = onnxruntime.InferenceSession(path, options)
    for _ in range(_RUNS):
        session.run(None, {session.get_inputs()[0].name: batch.numpy()})
    nodes = defaultdict[tuple[str, str], list[float]](list)
    for event in json.loads(Path(session.end_profiling()).read_text(encoding="utf-8")):
        if event["cat"] == "Node":
            nodes[event["args"]["op_name"], event["name"]].append(1e3 * event["dur"])
    return sum((Counter({_group(type, 0): statistics.median(times)}) for (type, _), times in nodes.items()), Counter())


def expected(graph: Graph) -> Counter[str]:
    rates, work = BACKENDS["onnxruntime"].costs.rates, planned_work(graph, _BATCH / _EXAMPLE)
    return sum((Counter({_group(term, 1): rates.get(term, 0) * work[term]}) for term in work), Counter())


def _group(name: str, column: int) -> str:
    return next((group for group, words in _GROUPS.items() if any(word in name for word in words[column])), "others")


def report(name: str, target: str, files: Files) -> None:
    batch, (graph, _) = torch.randn(_BATCH, 3, 224, 224), files["integer"]
    costs, share = BACKENDS[target].costs, _BATCH / _EXAMPLE
    runs = [opened(target, path) for _, path in files.values()]
    (measured,) = over_first(*(lambda run=run: run([batch]) for run in runs), rounds=_RUNS)
    promised = planned_time(graph, costs, share) / float_time(graph, costs, share)
    print(f"{name}: expected {promised:.2f} of float's latency, measured {measured:.2f}")
    for kind, (graph, path) in files.items() if target == "onnxruntime" else ():
        ours, theirs = expected(graph), profiled(path, batch)
        groups = (f"{group} {ours[group] / 1e6:.1f} and {theirs[group] / 1e6:.1f}" for group in (*_GROUPS, "others"))
        print(f"  {kind}, ms expected and profiled: {', '.join(groups)}")


def cost_check(target: str) -> None:
    """Set a runtime's costs beside its latency and, for ONNX Runtime, its profile."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in NETWORKS:
            report(name, target, exported(name, target, Path(folder)))
