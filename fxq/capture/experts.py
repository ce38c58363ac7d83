"""transformers stacks the experts of a mixture into one tensor. Apart, each is a linear layer with its own tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.deferred import Deferred
from fxq.capture.calls import with_forward
from fxq.capture.shallow import shallow_copy


def with_separate_experts(model: nn.Module) -> nn.Module:
    """A copy that shares the model's tensors, if it has such stacks."""
    if not any(map(_is_stack, model.modules())):
        return model
    separate_experts(copied := shallow_copy(model))
    return copied


def separate_experts(model: nn.Module) -> None:
    stacks: list[Any] = [module for module in model.modules() if _is_stack(module)]
    for stack in stacks:
        for role, name in (("first", "gate_up_proj" if stack.has_gate else "up_proj"), ("second", "down_proj")):
            weights, biases = getattr(stack, name), getattr(stack, f"{name}_bias") if stack.has_bias else None
            layers = (_layer(weights, biases, index, stack.is_transposed) for index in range(len(weights)))
            stack.add_module(role, nn.ModuleList(layers))
            for attribute in (name, f"{name}_bias")[: 1 + stack.has_bias]:
                delattr(stack, attribute)
        stack.forward = with_forward(stack, _forward)


def _is_stack(module: Any) -> bool:
    is_declared = all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate"))
    return (
        is_declared
        and isinstance(getattr(module, "down_proj", None), Tensor)
        and not getattr(module, "has_post_expert_norm", False)
    )


def _layer(weights: Tensor, biases: Tensor | None, index: int, is_transposed: bool) -> nn.Linear:
    def read() -> Tensor:
        return (weights[index].T if is_transposed else weights[index]).detach().contiguous()

    shape = weights.shape[:0:-1] if is_transposed else weights.shape[1:]
    layer = nn.Linear(shape[1], shape[0], biases is not None, device="meta")
    weight = (
        Deferred.of(lambda: read().clone(), shape, weights.dtype, weights.device)
        if isinstance(weights, Deferred)
        else read()
    )
    layer.weight = nn.Parameter(weight, weights.requires_grad)
    if biases is not None:
        layer.bias = nn.Parameter(biases[index].detach(), biases.requires_grad)
    return layer


def _forward(stack: Any, values: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    total = torch.zeros_like(values)
    for index, (first, second) in enumerate(zip(stack.first, stack.second, strict=True)):
        is_chosen = chosen == index
        tokens = is_chosen.any(1).nonzero().squeeze(1)
        hidden = first(values.index_select(0, tokens))
        hidden = stack._apply_gate(hidden) if stack.has_gate else stack.act_fn(hidden)
        share = (shares * is_chosen).sum(1, keepdim=True).index_select(0, tokens)
        total = total.index_put((tokens,), total.index_select(0, tokens) + (second(hidden) * share).to(total.dtype))
    return total
