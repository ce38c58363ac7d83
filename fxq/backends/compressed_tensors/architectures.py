"""What transformers does to an architecture's tensors as it loads them: it renames some, and stacks experts."""

import copy
import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn

from fxq._support.extras import require
from fxq.capture.experts import separate_experts
from fxq.modules.replacing import MisfitError

_SEPARATED = re.compile(r"(?P<stack>.+\.experts)\.(?P<role>first|second)\.(?P<index>\d+)")


class Part(NamedTuple):
    """Some rows of a tensor, and their name in the files."""

    name: str
    rows: slice = slice(None)


def is_expert(path: str) -> bool:
    """Whether it is that of a layer which capture has taken from a stack."""
    return bool(_SEPARATED.fullmatch(path))


def published_class(model: Any) -> Any:
    """The class of transformers' own that the model has or derives from, or None."""
    return next((cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")), None)


def check_architecture(model: Any) -> None:
    """Raise `MisfitError` unless `from_pretrained` could load it with packed layers."""
    if (cls := published_class(model)) is None:
        raise MisfitError("its architecture is not part of transformers")
    with torch.device("meta"):
        hollow, without_weights = (cls._from_config(copy.deepcopy(model.config)) for _ in range(2))
        separate_experts(hollow)
    if not (layers := [module for module in without_weights.get_decoder().modules() if isinstance(module, nn.Linear)]):
        raise MisfitError("its layers are no nn.Linear, and compressed-tensors holds only those")
    stored_parts(hollow)
    for path, tensor in model.named_parameters():
        if tensor.dim() == 3 and ".experts." in path:
            is_for_training = path not in hollow.state_dict()  # `quantize` would have parted them
            raise MisfitError(f"{'in training, ' * is_for_training}{path} holds all experts as one tensor")
    for layer in layers:
        del layer.weight
    try:
        without_weights.initialize_weights()
    except AttributeError as error:
        raise MisfitError("as transformers loads it, its code reads weights that would be packed") from error


def stored_parts(model: Any) -> dict[str, list[Part]]:
    """For each tensor of a model whose experts are apart, as `save_pretrained` would write it.

    Raises:
        MisfitError: if that rearranges weights in a way that quantized ones would not survive.
    """
    marks = {name: torch.empty_like(tensor, device="meta") for name, tensor in model.state_dict().items()}
    experts = {name: found for name in marks if (found := _SEPARATED.fullmatch(name.rpartition(".")[0]))}
    parts: dict[str, list[Part]] = {}
    for stack, role in dict.fromkeys((found["stack"], found["role"]) for found in experts.values()):
        parts |= _of_stack(model, stack, role)
    renamed = _as_saved(model, {name: mark for name, mark in marks.items() if name not in experts})
    by_mark = {id(mark): name for name, mark in renamed.items()}
    parts |= {name: [Part(by_mark[id(mark)])] for name, mark in marks.items() if id(mark) in by_mark}
    if lost := next((name for name in marks if name not in parts), None):
        raise MisfitError(f"transformers rearranges {lost} as it loads")
    return parts


def _of_stack(model: Any, path: str, role: str) -> dict[str, list[Part]]:
    """A stand-in that holds the number of each row shows where the rows go."""
    stack, parts = model.get_submodule(path), defaultdict(list)
    name = "down_proj" if role == "second" else "gate_up_proj" if stack.has_gate else "up_proj"
    count, rows = len(layers := getattr(stack, role)), layers[0].out_features
    numbers = torch.arange(count * rows, device="cpu").view(count, rows, 1)
    for stored, piece in _as_saved(model, {f"{path}.{name}": numbers}).items():
        index, start = divmod(int(piece.min()), rows)
        if stack.is_transposed or stack.has_bias or not piece.equal(numbers[index, start : start + len(piece)]):
            raise MisfitError(f"its checkpoints hold the experts of {path} as one tensor")
        parts[f"{path}.{role}.{index}.weight"].append(Part(stored, slice(start, start + len(piece))))
    return parts


def _as_saved(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return require("transformers.core_model_loading", "vllm").revert_weight_conversion(model, tensors)
