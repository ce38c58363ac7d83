"""Libraries that only some features need."""

import importlib
from typing import Any

from fxq.errors import FxqError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FxqError(
            f"This needs {error.name}. Install fxq with its {extra!r} extra: pip install '.[{extra}]'."
        ) from error
