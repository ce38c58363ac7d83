"""Loading the model that the command line names, with its preprocessing."""

import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fxq._support.extras import require
from fxq.capture.tracing import Model
from fxq.errors import FxqError, first_line, suggest
from fxq.passes.protocol import Pass
from fxq.targets.target import Target

_FORMS = "package.module:callable, file.py:callable, file.pt2, timm:NAME or hf:NAME"
_MOST_TOKENS = 512


@dataclass(frozen=True)
class Source:
    """A model, and functions that turn a list of images or of texts into a batch for it, if it brings its own."""

    model: Model
    from_images: Callable[[list[Any]], Any] | None = None
    from_texts: Callable[[list[str]], Any] | None = None


def load_model(spec: str) -> Source:
    kind, _, name = spec.partition(":")
    try:
        if kind in ("timm", "hf"):
            return _from_timm(name) if kind == "timm" else _from_transformers(name)
        if spec.endswith(".pt2"):
            return Source(torch.export.load(_existing(spec)))
        found = load_callable(spec)
        model = found if isinstance(found, nn.Module) else found()
    except FxqError:
        raise
    except Exception as error:  # the user's code, or a hub
        raise FxqError(f"Cannot load {spec}: {first_line(error)}. Check that it loads in Python.") from error
    if not isinstance(model, Model):
        raise FxqError(f"{spec} returns a {type(model).__name__}. Make it return an nn.Module.")
    return Source(model)


def is_published(spec: object) -> bool:
    """Whether `spec` names a model on a hub. Loading that runs no code of the user's, and the name is no local path."""
    return isinstance(spec, str) and bool(re.fullmatch(r"(timm|hf):\w[\w.-]*(/\w[\w.-]*)?", spec))


def folder_of(spec: str) -> Path | None:
    """Where a saved transformers or timm model lies, if `spec` names a folder."""
    found = re.fullmatch(r"(?:hf|timm:local-dir):(.+)", spec)
    return Path(found[1]) if found and Path(found[1]).is_dir() else None


def files_named_by(*specs: str | None) -> list[Path]:
    """The programs and source files among them."""
    names = (name for spec in specs if spec for name in (spec, spec.rpartition(":")[0]))
    return [Path(name).expanduser() for name in names if name.endswith((".py", ".pt2"))]


def load_callable(spec: str) -> Callable[..., Any]:
    return _load(spec, "callable", callable)


def load_target(spec: str) -> Target:
    return _load(spec, "Target", lambda value: isinstance(value, Target))


def load_pass(spec: str) -> Pass:
    return _load(spec, "Pass", lambda value: isinstance(value, Pass))


def _load(spec: str, kind: str, fits: Callable[[Any], bool]) -> Any:
    where, _, name = spec.rpartition(":")
    if not where:
        raise FxqError(f"{spec!r} names no {kind}. Valid forms: {_FORMS}.")
    try:
        if where.endswith(".py"):
            module = _run_file(_existing(where))
        else:
            sys.path.append(str(Path.cwd()))
            module = importlib.import_module(where)
    except FxqError:
        raise
    except Exception as error:
        raise FxqError(f"Cannot import {where}: {first_line(error)}. Check that it imports in Python.") from error
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
    if not fits(found):
        public = (key for key, value in vars(module).items() if fits(value) and not key.startswith("_"))
        raise FxqError(f"{where} has no {kind} {name!r}. {suggest(name, public)}")
    return found


def plain_images(images: list[Any], size: int | None) -> torch.Tensor:
    """RGB from 0 to 1."""
    if size:
        images = [require("PIL.ImageOps", "timm").fit(image, (size, size)) for image in images]
    if len(sizes := {image.size for image in images}) > 1:
        raise FxqError(f"The images differ in size, such as {sizes.pop()} and {sizes.pop()}. Give --image-size.")
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous() / 255


def _existing(name: str) -> Path:
    if not (path := Path(name).expanduser()).is_file():
        raise FxqError(f"There is no file {path}. MODEL is one of {_FORMS}.")
    return path.resolve()


@functools.cache
def _run_file(path: Path) -> Any:
    sys.path.insert(0, str(path.parent))  # it may import its neighbours
    spec = importlib.util.spec_from_file_location(f"fxq_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_timm(name: str) -> Source:
    timm = require("timm", "timm")
    model = timm.create_model(name, pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return Source(model, from_images=lambda images: torch.stack([transform(image) for image in images]))


def _from_transformers(name: str) -> Source:
    transformers = require("transformers", "transformers")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    model = architecture.from_pretrained(name, dtype=torch.float32)

    @functools.cache
    def processor(kind: str) -> Any:
        try:
            return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise FxqError(f"hf:{name} has no {kind}: {first_line(error)}. Give its inputs as an .npz file.") from error

    def from_texts(texts: list[str]) -> Any:
        tokenizer = processor("AutoTokenizer")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        longest = min(
            tokenizer.model_max_length, getattr(config, "max_position_embeddings", _MOST_TOKENS), _MOST_TOKENS
        )
        return tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")

    def from_images(images: list[Any]) -> Any:
        return processor("AutoImageProcessor")(images, return_tensors="pt")

    reads = model.main_input_name
    return Source(model, from_images if reads == "pixel_values" else None, from_texts if reads == "input_ids" else None)
