"""Measures fxq, and its peers where they are installed. Run nothing else meanwhile."""

import argparse
from pathlib import Path

from benchmarks import (
    comparison,
    cost_check,
    costs,
    detection,
    devices,
    distillation,
    executorch,
    generation,
    llama_cpp,
    models,
    plot,
    pytorch,
    scaling,
    training,
)
from benchmarks.workloads import WORKLOADS


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(run, *, needs_data: bool):
        subparser = commands.add_parser(run.__name__.replace("_", "-"), help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        if needs_data:
            subparser.add_argument("data", type=Path, help="a folder laid out as docs/benchmarks.md describes")
        return subparser.add_argument

    add = command(comparison.compare, needs_data=True)
    add("names", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help=", ".join(WORKLOADS))
    add("--tools", nargs="+", help="onnxruntime, nncf, torchao, fxq, or fxq with options: fxq:scheme=w4a8,effort=best")
    add("--runtime", choices=["onnxruntime", "openvino"], default="onnxruntime")
    add("--record", type=Path, help="append each row to this file, as JSON")
    add = command(plot.plot, needs_data=False)
    add("record", type=Path, help="what compare wrote with --record")
    add("picture", type=Path, help="the file to write, such as plot.svg")
    command(models.other_models, needs_data=True)("names", nargs="*", metavar="MODEL", help=", ".join(models.MODELS))
    add = command(detection.detection, needs_data=True)
    add("--calibration", type=int, default=128)
    add("--pictures", type=int, default=872)
    command(distillation.fine_tuning, needs_data=True)("--steps", type=int, default=240)
    add = command(pytorch.in_pytorch, needs_data=True)
    add("names", nargs="+", choices=WORKLOADS, metavar="WORKLOAD")
    add("--compiled", action="store_true", help="also under torch.compile")
    add = command(devices.on_npu, needs_data=True)
    add("names", nargs="+", choices=WORKLOADS, metavar="WORKLOAD")
    add("--target", choices=["qnn-int", "qnn"], default="qnn-int")
    add("--scheme", default="w8a8")
    add("--samples", type=int, default=16)
    command(devices.in_ncnn, needs_data=True)("names", nargs="+", choices=WORKLOADS, metavar="WORKLOAD")
    command(executorch.in_executorch, needs_data=True)("names", nargs="+", choices=WORKLOADS, metavar="WORKLOAD")
    add = command(costs.costs, needs_data=False)
    add("target", choices=["onnxruntime", "openvino", "executorch"])
    add("cpu", help="its name, for the record")
    add("--few", action="store_true", help="one shape of each network, and one sample, where export is slow")
    command(cost_check.cost_check, needs_data=False)("target", choices=["onnxruntime", "openvino"])
    command(pytorch.tokens_in_pytorch, needs_data=False)
    command(generation.language_model, needs_data=True)("--effort", default="balanced")
    command(llama_cpp.in_llama_cpp, needs_data=True)
    for task in (generation.translation, generation.transcription):
        command(task, needs_data=True)("schemes", nargs="+", metavar="SCHEME")
    for run in (training.digits, training.training_step, scaling.normalization, scaling.more_data, scaling.simulation):
        command(run, needs_data=False)
    return parser


def main() -> None:
    arguments = vars(parser().parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
