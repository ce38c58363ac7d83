"""Loading the model that the command line names, with its preprocessing."""

import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxq._support.extras import require
from fxq.api.targets import Target, TargetLike
from fxq.capture.tracing import Model
from fxq.cli.pretrained import Pretrained
from fxq.cli.reading import Reading
from fxq.errors import FxqError, first_line, suggest
from fxq.passes.protocol import Pass
from fxq.planning.backend import Backend

_FORMS = "package.module:callable, file.py:callable, file.pt2, timm:NAME or hf:NAME"


@dataclass(frozen=True)
class Source:
    """A model, and the function that turns images, texts or sound files into its batches, if it brings one."""

    model: Model
    from_images: Callable[[list[Any]], Any] | None = None
    from_texts: Callable[[Path, Sequence[str], int, int], Reading] | None = None
    from_sounds: Callable[[list[Path]], Any] | None = None


def load_model(spec: str, device: str | None = None) -> Source:
    kind, _, name = spec.partition(":")
    try:
        if kind in ("timm", "hf"):
            return _from_timm(name) if kind == "timm" else _from_transformers(name, device)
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


def load_callable(spec: str) -> Callable[..., Any]:
    return _load(spec, "callable", callable)


def load_target(spec: str) -> TargetLike:
    """A name, or a user's own as FILE.py:NAME or package.module:NAME."""
    if ":" not in spec and not spec.endswith(".py"):
        return spec
    return _load(spec, "Target or Backend", lambda value: isinstance(value, Target | Backend))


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


def _from_transformers(name: str, device: str | None) -> Source:
    pretrained = Pretrained(name, device)
    match pretrained.model.main_input_name:
        case "input_ids":
            return Source(pretrained.model, from_texts=pretrained.from_texts)
        case "pixel_values":
            return Source(pretrained.model, from_images=pretrained.from_images)
        case "input_features" | "input_values":
            return Source(pretrained.model, from_sounds=pretrained.from_sounds)
    return Source(pretrained.model)
