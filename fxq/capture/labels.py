"""Finding out by trial which entries of a batch are labels, and which are optional inputs."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.capture.adapters import base_model
from fxq.capture.outcomes import Outcome
from fxq.capture.skeleton import is_transformers_model
from fxq.capture.trial import tensors_within
from fxq.errors import FxqError

LABEL_KEYS = ("label", "labels")
UNREAD = "the model does not read it"
_REJECTED, _LOSS = "the model cannot take it", "it turns the model's result into a loss"
_IGNORED = -100  # a label that no loss counts

Run = Callable[[Mapping[str, Any]], Outcome | None]


def is_mask_name(name: str) -> bool:
    return re.search("mask|pad|token_type", name) is not None


def decoder_inputs(model: Any, arguments: Mapping[str, Any]) -> Tensor | None:
    """Those that an encoder-decoder of transformers makes of its labels, if `arguments` have no others."""
    model, labels = base_model(model), arguments.get("labels")
    is_given = any(arguments.get(name) is not None for name in ("decoder_input_ids", "decoder_inputs_embeds"))
    if is_given or not (isinstance(labels, Tensor) and is_transformers_model(model)):
        return None
    if not (model.config.is_encoder_decoder and model.can_generate()):
        return None
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    shifted = F.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return shifted.masked_fill(shifted == _IGNORED, model.config.pad_token_id)


def find_labels(run: Run, arguments: Mapping[str, Any], optional: Sequence[str], *, are_named: bool) -> dict[str, str]:
    """Those of the `optional` arguments that are labels, each with the reason.

    An entry that the batch names after a parameter is meant for it, unless it is called a label or yields a loss.
    """
    outcomes: dict[frozenset[str], Outcome | None] = {}

    def without(*names: str) -> Outcome | None:
        if (key := frozenset(names)) not in outcomes:
            outcomes[key] = run({name: value for name, value in arguments.items() if name not in key})
        return outcomes[key]

    doubtful = [name for name in optional if name in LABEL_KEYS or not are_named]
    endings = (doubtful[start:] for start in range(len(doubtful), -1, -1))
    if (rejected := next((ending for ending in endings if without(*ending)), None)) is None:
        return dict.fromkeys(doubtful if are_named else (), _REJECTED)  # the batch does not fit, as capture will tell
    labels = dict.fromkeys(rejected, _REJECTED)
    for name in optional if any(_scalars(without(*rejected))) else ():
        # A loss may need several labels together, or add up several that each yield one.
        ends_loss = _adds_loss(without(*rejected), without(*rejected, name))
        if ends_loss or _adds_loss(without(*{*optional} - {name}), without(*optional)):
            labels.setdefault(name, _LOSS)
    for name in (name for name in reversed(doubtful) if tensors_within(arguments[name])):
        if name in labels or not (outcome := without(*labels)) or not (rest := without(*labels, name)):
            continue
        if name not in outcome.read:
            labels[name] = UNREAD
        elif are_named or _may_be_target(name, arguments[name], tensors_within(arguments)[0], rest):
            raise FxqError(
                "The model runs both with and without the entry of a batch that would fill its optional parameter "
                f"{name!r}, so that may be an input or a label. Pass inputs=, a function from a batch to the model's "
                "arguments, such as `lambda batch: batch` to keep every entry."
            )
    return labels


def _scalars(outcome: Outcome | None) -> tuple[int, int]:
    """How many float results have no axes, and how many have one element."""
    floats = [tensor for tensor in outcome.tensors if tensor.is_floating_point()] if outcome else []
    return sum(tensor.dim() == 0 for tensor in floats), sum(tensor.numel() == 1 for tensor in floats)


def _adds_loss(labelled: Outcome | None, plain: Outcome | None) -> bool:
    return plain is not None and any(map(operator.gt, _scalars(labelled), _scalars(plain)))


def _may_be_target(name: str, entry: Any, first: Tensor, outcome: Outcome) -> bool:
    """Whether it has one value for each sample, each element of the prediction, or each of its rows of classes."""
    if not isinstance(entry, Tensor) or (is_mask_name(name) and entry.dim() > 1 and _is_binary(entry)):
        return False
    shapes: list[Sequence[int]] = [first.shape[:1], *(prediction.shape for prediction in outcome.tensors[:1])]
    if not entry.is_floating_point():
        shapes += [(*shapes[-1][:1], *shapes[-1][2:]), shapes[-1][:-1]]
    return entry.dim() > 0 and any(_squeezed(entry.shape) == _squeezed(shape) for shape in shapes)


def _is_binary(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool or bool(((tensor == 0) | (tensor == 1)).all())


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
