"""The ways in which data sets write a chat, brought to the one that chat templates take."""

import ast
import json
from contextlib import suppress
from typing import Any

Chat = list[dict[str, Any]]

_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text")
_ROLES = {"human": "user", "prompter": "user"} | dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")


def as_chat(cell: Any) -> Chat | None:
    """Messages with `role` and `content`, if `cell` is a list of messages, or holds one as text."""
    if isinstance(cell, str) and cell.startswith("[{"):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # Into a CSV file, pandas writes a list as Python spells it.
            cell = ast.literal_eval(cell) if cell.startswith("[{'") else json.loads(cell)
    if not isinstance(cell, list):
        return None
    chat = [message for item in cell if (message := _message(item))]
    return chat if len(chat) == len(cell) and any(message["content"] for message in chat) else None


def turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": well_formed(content)}


def well_formed(text: str) -> str:
    """JSON can hold half of an emoji, where a post was cut short. Tokenizers crash on that."""
    return text.encode(errors="ignore").decode()


def _message(item: Any) -> dict[str, Any] | None:
    if not isinstance(item, dict):
        return None
    # Parquet gives every message the fields that any has, and a template asks only whether one is there.
    fields = {key: value for key, value in item.items() if value is not None}
    role = next((fields.pop(key) for key in _ROLE_KEYS if key in fields), None)
    content = next((fields.pop(key) for key in _CONTENT_KEYS if key in fields), "")  # a call of a tool has none
    if isinstance(content, list):
        content = "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        return None
    role = role.strip().lower()
    return fields | turn(_ROLES.get(role, role), content)
