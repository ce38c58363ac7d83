"""Tensors that a model holds under several paths."""

from collections.abc import Mapping

from torch import Tensor, nn


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, under all their paths."""
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def first_paths(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each path, the first that leads to the same tensor."""
    first: dict[int, str] = {}
    return {path: first.setdefault(id(tensor), path) for path, tensor in tensors.items()}


def omit_tied(model: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """A hook for `state_dict`, since safetensors refuses to write a tensor twice."""
    for path, first in first_paths(named_tensors(model)).items():
        if path != first:
            state.pop(prefix + path, None)


def restore_tied(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for path, first in first_paths(named_tensors(model)).items():
        if prefix + first in state:
            state.setdefault(prefix + path, state[prefix + first])
