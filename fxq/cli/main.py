"""The `fxq` command: its arguments, and how it ends."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from fxq.errors import FxqError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        # Imported late, so that --help does not wait for PyTorch.
        if arguments.command == "example":
            from fxq.cli.example import run_example

            run_example(arguments.output)
        else:
            from fxq.cli.quantize import run_quantize

            run_quantize(arguments)
    except FxqError as error:
        print(f"fxq: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fxq", description="From a PyTorch model to a fast, accurate ONNX file.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"fxq {version('fxq')}")
    commands = parser.add_subparsers(dest="command", required=True)

    example = commands.add_parser("example", help="train, quantize and measure a small network", allow_abbrev=False)
    example.add_argument("-o", "--output", type=Path, metavar="OUT.onnx", help="keep the quantized file")

    add = commands.add_parser("quantize", help="quantize a model and write it as ONNX", allow_abbrev=False).add_argument
    add("model", metavar="MODEL", help="package.module:callable, file.py:callable, file.pt2, timm:NAME or hf:NAME")
    add(
        "--data",
        type=Path,
        required=True,
        metavar="PATH",
        help="a folder of images, a text file with one sample a line, or .npy, .npz or .safetensors",
    )
    add("-o", "--output", type=Path, required=True, metavar="OUT.onnx", help="the file to write")
    add("--save", type=Path, metavar="OUT.fxq", help="also save the quantized model, for fxq.load")
    add("--target", default="onnxruntime", help="the runtime (default: %(default)s)")
    add("--scheme", default="w8a8", help="w<bits>a<bits>, w<bits> or w8a8-dynamic (default: %(default)s)")
    add("--effort", default="balanced", help="fast, balanced or best (default: %(default)s)")
    add("--ranges", help="minmax, percentile, mse or kl (default: what the effort calls for)")
    add("--steps", type=_positive, metavar="N", help="how long --effort best learns each block")
    add(
        "--override",
        type=_pair,
        action="append",
        default=[],
        metavar="MODULES=SCHEME",
        help="such as 'head.*=float' or 'nn.Embedding=w8'; may be repeated",
    )
    add(
        "--dynamic-shapes",
        type=_axes,
        action="append",
        default=[],
        metavar="INPUT=AXES",
        help="such as x=0,2,3; may be repeated",
    )
    add(
        "--submodule",
        action="append",
        default=[],
        metavar="PATH",
        help="quantize only this part, into OUT.PATH.onnx; may be repeated",
    )
    add("--inputs", metavar="FILE.py:FUNCTION", help="a function from a batch to the model's arguments")
    add("--device", help="cpu or cuda (default: where the model is)")
    add("--progress", action=argparse.BooleanOptionalAction, help="draw progress bars (default: in a terminal)")
    add(
        "--samples",
        type=_positive,
        default=512,
        metavar="N",
        help="the most samples to use, spread over the data (default: %(default)s)",
    )
    add("--batch-size", type=_positive, default=8, metavar="N", help="(default: %(default)s)")
    add(
        "--image-size",
        type=_positive,
        metavar="N",
        help="resize and crop images to N pixels a side, for a model without its own preprocessing",
    )
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} has no '='")
    return name.strip(), value.strip()


def _axes(text: str) -> tuple[str, list[int]]:
    name, axes = _pair(text)
    try:
        return name, [int(axis) for axis in axes.split(",") if axis.strip()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{axes!r} is not a list of axes, such as 0,2,3") from None
