"""A wrapper that other code takes for the model inside it."""

import inspect
from typing import Any

from torch import nn

from fxq.capture.adapters import base_model
from fxq.capture.skeleton import is_transformers_model

_CONTAINER_METHODS = ("__getitem__", "__iter__", "__len__")


class Mirror(nn.Module):
    """Shows the name and the signature of its `model`, and has every attribute and method of it that it lacks itself.

    By the signature the transformers Trainer decides which columns are labels, and who scales the loss. It looks on the
    class, so `_mirror` gives each wrapper a subclass of its own.
    """

    model: nn.Module
    _public_class: "type[Mirror] | None" = None  # until it mirrors

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if self._public_class is None or name.startswith("__"):  # FSDP2 marks what it has sharded under such names
                raise
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting goes to the model that reads it. Marks and wrapped methods, as trainers leave them, stay here."""
        is_setting = self._public_class and not name.startswith("_") and name not in super().__dir__()
        if is_setting and hasattr(self.model, name) and not inspect.ismethod(getattr(self.model, name)):
            setattr(self.model, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The subclass has no name that pickle could import, so it is made again."""
        return _blank, (self._public_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mirror()

    def _get_name(self) -> str:
        return type(model).__name__ if is_transformers_model(model := base_model(self.model)) else super()._get_name()

    def _mirror(self) -> None:
        public, model = type(self), base_model(self.model)

        def forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            return public.forward(wrapper, *args, **kwargs)

        signature = inspect.signature(model.forward)
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
        members = {"forward": forward, "_public_class": public, "__module__": public.__module__}
        members |= {name: _passing_on(name) for name in _CONTAINER_METHODS if hasattr(type(self.model), name)}
        self.__class__ = type(f"{public.__name__}Of{type(model).__name__}", (public,), members)


def _passing_on(name: str) -> Any:
    return lambda wrapper, *args: getattr(wrapper.model, name)(*args)


def _blank(cls: type[Mirror]) -> Mirror:
    return cls.__new__(cls)
