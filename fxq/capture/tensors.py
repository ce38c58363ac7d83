"""Refusing tensors that fxq cannot compute with."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.internals import tree_leaves
from fxq.errors import FxqError, some


def tensors_in(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Each with the name of the argument that holds it."""
    return (
        (name, leaf) for name, value in arguments.items() for leaf in tree_leaves(value) if isinstance(leaf, Tensor)
    )


def is_empty(arguments: Mapping[str, Any]) -> bool:
    """The first tensor counts the samples. A later one may be empty, as a cache is at the first step."""
    first = next((tensor for _, tensor in tensors_in(arguments)), None)
    return first is not None and first.dim() > 0 and first.size(0) == 0


def as_plain(tensor: Tensor) -> Tensor:
    """Without a subclass that only carries further data, as those of MONAI and torchvision do."""
    is_thin = type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return tensor.as_subclass(Tensor) if is_thin else tensor


def check_has_values(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise FxqError(f"{name!r} is on the meta device, so it has no values. Use real tensors, on the CPU or a GPU.")


def check_is_loaded(model: nn.Module) -> None:
    if lazy := [
        name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if nn.parameter.is_lazy(tensor)
    ]:
        raise FxqError(f"The model is lazy, and has not made {some(lazy)} yet. Call it once first.")
    # accelerate leaves an offloaded weight on the meta device, and a hook fetches it for each call.
    if any(hasattr(module, "_hf_hook") for module in model.modules()) and (
        offloaded := [name for name, parameter in model.named_parameters() if parameter.is_meta]
    ):
        raise FxqError(
            f"The model's device_map offloads {some(offloaded)} to the CPU or to disk, but fxq needs every weight in "
            "place. Load it without offload: on GPUs that hold all of it, or with device_map='cpu'."
        )


def check_dense(name: str, tensor: Tensor) -> None:
    if tensor.is_nested:
        raise FxqError(f"{name!r} is a nested tensor, which ONNX cannot take. Pad it, with to_padded_tensor().")
    if tensor.layout != torch.strided:
        raise FxqError(
            f"{name!r} has the layout {tensor.layout}, but fxq needs dense tensors. Convert it with to_dense(), or "
            "quantize the parts around it with submodules=[...]."
        )
