"""A wrapper that trainers take for the model inside it."""

import inspect
from typing import Any

from torch import nn

from fxq.capture.skeleton import is_transformers_model

# What the transformers Trainer reads from a model, and otherwise fills in with a guess.
_FORWARDED = frozenset({
    "accepts_loss_kwargs", "config", "hf_device_map", "loss_type", "main_input_name",
    *(f"{kind}_checkpointing_{switch}" for kind in ("activation", "gradient") for switch in ("disable", "enable")),
})  # fmt: skip


class Mirror(nn.Module):
    """Shows the name, the signature and some attributes of its `model`.

    By these the transformers Trainer decides which columns are labels, whether to shift them, and who scales the loss.
    It looks on the class, so `_mirror` gives each wrapper a subclass of its own.
    """

    model: nn.Module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bare_model(), name) if name in _FORWARDED else super().__getattr__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The subclass has no name that pickle could import, so it is made again."""
        return _blank, (self._public_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mirror()

    def _get_name(self) -> str:
        return type(model).__name__ if is_transformers_model(model := self._bare_model()) else super()._get_name()

    def _bare_model(self) -> nn.Module:
        """Without peft's wrapper."""
        return self.model.get_base_model() if hasattr(type(self.model), "get_base_model") else self.model  # type: ignore[operator]

    def _mirror(self) -> None:
        public, model = type(self), self._bare_model()

        def forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            return public.forward(wrapper, *args, **kwargs)

        signature = inspect.signature(model.forward)
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
        members = {"forward": forward, "_public_class": public, "__module__": public.__module__}
        self.__class__ = type(f"{public.__name__}Of{type(model).__name__}", (public,), members)


def _blank(cls: type[Mirror]) -> Mirror:
    return cls.__new__(cls)
