"""The `fxq` command: its arguments, and how it ends."""

import argparse
import importlib
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from fxq._version import VERSION
from fxq.errors import FxqError

Add = Callable[..., object]

_MODEL_FORMS = "package.module:callable, file.py:callable, file.pt2, timm:NAME or hf:NAME"


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if all is well, 1 for a refusal, 2 for wrong arguments, and 3 if a check fails."""
    arguments = parser().parse_args(argv)
    try:
        # Imported late, so that --help does not wait for PyTorch.
        module = importlib.import_module(f"fxq.cli.{arguments.module}")
        return getattr(module, f"run_{arguments.command}")(arguments) or 0
    except FxqError as error:
        print(f"fxq: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fxq", description="From a PyTorch model to a small, fast and accurate file.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"fxq {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, module: str, help: str) -> Add:
        subparser = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        subparser.set_defaults(module=module)
        return subparser.add_argument

    add = command("example", "example", "train, quantize and measure a small network")
    add("-o", "--output", type=Path, metavar="OUT.onnx", help="keep the quantized file")

    add = command("quantize", "quantize", "quantize a model and write its target's file")
    add("model", metavar="MODEL", help=_MODEL_FORMS)
    _data_arguments(add, samples=512)
    _quantize_arguments(add)

    add = command("analyze", "checks", "show which layers hurt; exits with 3 below --min-sqnr")
    _check_arguments(add, samples=16)
    add("-o", "--output", type=Path, metavar="REPORT", help="also write the report, as .html or .json")

    add = command(
        "verify", "checks", "run a file in its runtime; exits with 3 if it is wrong, slow or below --min-sqnr"
    )
    _check_arguments(add, samples=32)
    add("file", type=Path, metavar="FILE", help="the exported file or folder")
    add("--target", metavar="FILE.py:TARGET", help="your own target or back end, whose code no saved model holds")
    add("--allow-slower", action="store_true", help="pass a file that is slower than float")

    command("targets", "targets", "list the built-in targets")
    return parser


def _data_arguments(add: Add, samples: int) -> None:
    add(
        "--data",
        type=Path,
        required=True,
        metavar="PATH",
        help="a folder of images, sounds or texts; text; .csv, .tsv, .json[l] or .parquet; .npy, .npz or .safetensors",
    )
    add(
        "--column",
        dest="columns",
        action="append",
        default=[],
        metavar="NAME",
        help="a table's column of text or chats, twice for pairs; or an array to take, once for each input",
    )
    add(
        "--samples",
        type=_positive,
        default=samples,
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
    add("--inputs", metavar="FILE.py:FUNCTION", help="a function from a batch to the model's arguments")


def _check_arguments(add: Add, samples: int) -> None:
    add("saved", type=Path, metavar="MODEL.fxq", help="what quantize wrote with --save")
    _data_arguments(add, samples)
    add("--model", metavar="MODEL", help="whose preprocessing to use (default: the one that quantize used)")
    add("--min-sqnr", type=_number, metavar="DB", help="the least output SQNR that passes")
    add("--json", action="store_true", help="print JSON")


def _quantize_arguments(add: Add) -> None:
    add("-o", "--output", required=True, metavar="OUT", help="the file to write or, for hf: models, a FOLDER/")
    add("--save", type=Path, metavar="OUT.fxq", help="also save the quantized model, for fxq.load")
    add("--target", default="onnxruntime", help="a name from `fxq targets`, or FILE.py:TARGET (default: %(default)s)")
    add("--scheme", help="w<bits>a<bits>, w<bits>, w8a8-dynamic, fp8, nvfp4 or mxfp4 (default: the target's)")
    add("--effort", default="balanced", help="fast, balanced or best (default: %(default)s)")
    add(
        "--pass",
        dest="passes",
        action="append",
        default=[],
        metavar="NAME",
        help="a further pass, such as gptq, or FILE.py:PASS; may be repeated",
    )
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
        help="quantize only this part, or those like 'blocks.*' or nn.Linear, into OUT.PATH.onnx; may be repeated",
    )
    add("--min-sqnr", type=_number, metavar="DB", help="raise the cheapest layers until the output has this SQNR")
    add("--max-size", type=_number, metavar="MB", help="mix the widths of weights to fit this size")
    add(
        "--counted-output",
        action="append",
        metavar="NAME",
        help="an output that counts; may be repeated (default: all that are written)",
    )
    add("--metric", metavar="FILE.py:FUNCTION", help="a function from a model to a score, where higher is better")
    add("--max-drop", type=_number, metavar="X", help="raise the cheapest layers until --metric drops by at most X")
    add(
        "--pixels",
        type=_numbers,
        nargs=2,
        metavar=("MEAN", "STD"),
        help="take uint8 frames, channels last, in place of images normalized so; such as 0.5,0.5,0.5 0.25",
    )
    add("--keep-output", action="append", metavar="NAME", help="write only this output; may be repeated")
    add("--integer-outputs", action="store_true", help="give codes, whose scales stand in the file's metadata")
    add("--format", help="qdq, encodings or ncnn (default: what the target reads); for a folder, standard")
    add("--opset", type=int, choices=range(13, 22), metavar="N", help="13 to 21 (default: 21)")
    add("--size", type=_size, action="append", default=[], metavar="AXIS=N", help="fix an axis in the file, as batch=1")
    add("--bound", type=_size, action="append", default=[], metavar="AXIS=N", help="the most that a .pte file takes")
    add("--float-type", choices=["float32", "float16", "bfloat16", "float64"], help="of the file's inputs and outputs")
    add("--no-check", dest="check", action="store_false", help="keep the file without running it")
    add("--device", help="cpu or cuda (default: where the model is)")
    add("--progress", action=argparse.BooleanOptionalAction, help="draw progress bars (default: in a terminal)")


def _number(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise argparse.ArgumentTypeError(f"{text!r} is not a number, such as 27.5")


def _numbers(text: str) -> list[float]:
    return list(map(_number, text.split(",")))


def _size(text: str) -> tuple[str, int]:
    name, size = _pair(text)
    return name, _positive(size)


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
