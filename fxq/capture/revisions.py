"""Which commit on the Hub a transformers model was loaded from, and that commit's files."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxq._support.extras import require

_COMPARED_WEIGHTS = 16


def revision_of(model: Any) -> str | None:
    """None if it did not come from the Hub.

    Later releases of transformers keep no record of it. It is then the cached snapshot with the nearest weights, which
    also holds for a model that has been tuned since. Among equals it is the main branch.
    """
    name = model.name_or_path
    if not name or Path(name).exists():
        return None
    if recorded := getattr(model.config, "_commit_hash", None):
        return recorded
    repository = _cached_repository(name)
    snapshots = sorted(folder for folder in repository.glob("snapshots/*") if _weight_files(folder))
    if len(snapshots) <= 1:
        return snapshots[0].name if snapshots else "main"
    parameters = list(model.named_parameters())
    weights = {
        path.removeprefix(f"{model.base_model_prefix}."): weight.detach()
        for path, weight in parameters[:: math.ceil(len(parameters) / _COMPARED_WEIGHTS)]
    }
    main = (repository / "refs" / "main").read_text() if (repository / "refs" / "main").exists() else None
    return min(
        snapshots, key=lambda folder: (_distance(folder, weights, model.base_model_prefix), folder.name != main)
    ).name


def download(name: str, revision: str, patterns: Sequence[str]) -> Path:
    """A folder with these files of the revision. Where the Hub is out of reach, it has those that are cached."""
    try:
        hub = require("huggingface_hub", "transformers")
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception:  # a hub's errors share no base class
        if (snapshot := _cached_repository(name) / "snapshots" / revision).is_dir():
            return snapshot
        raise


def _cached_repository(name: str) -> Path:
    cache = require("huggingface_hub.constants", "transformers").HF_HUB_CACHE
    return Path(cache, "--".join(["models", *name.split("/")]))


def _weight_files(snapshot: Path) -> list[Path]:
    """They are links, which lead nowhere once the cache has been cleaned by hand."""
    files = list(snapshot.glob("model*.safetensors")) or list(snapshot.glob("pytorch_model*.bin"))
    return [file for file in files if file.is_file()]


def _distance(snapshot: Path, weights: Mapping[str, Tensor], prefix: str) -> float:
    """Of their first rows, which also stay in place when a table of embeddings is resized."""
    load_state_dict, gaps = require("transformers.modeling_utils", "transformers").load_state_dict, list[float]()
    for file in _weight_files(snapshot):
        for key, stored in load_state_dict(str(file)).items():  # mapped, so only what is compared is read
            if (weight := weights.get(key.removeprefix(f"{prefix}."))) is not None:
                old, new = (torch.atleast_2d(tensor)[0].to("cpu", torch.float32) for tensor in (stored, weight))
                gaps += [float((old - new).abs().mean())] if old.shape == new.shape else []
    return math.fsum(gaps) / len(gaps) if gaps else math.inf
