"""Finding the samples among a table's columns."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fxq.cli.chats import Chat, as_chat, turn, well_formed
from fxq.cli.sampling import spread
from fxq.cli.tables import Row
from fxq.errors import FxqError, suggest

Sample = tuple[str, ...] | Chat

# Columns that data sets are known to hold their samples in.
_USUAL = (
    ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "context"), ("question", "sentence"),
    ("question1", "question2"), ("query", "passage"), ("query", "document"), ("text", "text_pair"),
    ("text",), ("sentence",),
)  # fmt: skip
_CHATS = ("messages", "conversations", "conversation")
_SYSTEM_PROMPTS = ("system", "system_prompt")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input")
_CONTEXTS = ("input", "context")
_RESPONSES = ("response", "completion", "output", "answer", "solution", "chosen")
_NOT_SAMPLES = re.compile(r"(.*[_ ])?(id|idx|index|label|labels|score|split|url|path|file|filename)")
# Numbers, dates, flags, and lists of objects that were written as text.
_NOT_TEXT = re.compile(
    r"""([\W\d_]|(?<=\d)[etz])*|true|false|nan|n/?a|null|none|\[\{["'].*""", re.IGNORECASE | re.DOTALL
)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_MOST_INSPECTED, _MOST_WORDS_IN_A_CATEGORY, _LONGEST_CATEGORY = 1000, 3, 40


class Columns:
    """A table's columns, by their names in lower case. The fields of an object are columns too, as `meta.title`."""

    def __init__(self, path: Path, rows: Sequence[Row]) -> None:
        self._path, self._rows = path, rows
        spellings = dict.fromkeys(name for row in rows for name in row)
        self.names = list(dict.fromkeys(map(_key, spellings)))
        inspected = map(_flattened, [rows[0], *spread(rows[1:], _MOST_INSPECTED)])
        self._cells: dict[str, list[Any]] = {name: [] for name in self.names}
        for row in inspected:
            for name, cell in row.items():
                self._cells.setdefault(name, []).extend([cell] if cell not in (None, "", [], {}) else [])
        self._chats = [name for name in self.names if self._mostly(name, as_chat)]
        self._texts = [name for name in self.names if name not in self._chats and self._mostly(name, _is_text)]

    def asked(self, names: Sequence[str]) -> list[str]:
        for name in names:
            if _key(name) not in self._cells:
                raise FxqError(f"{self._path} has no column {name!r}. {suggest(name, self._cells)}")
            if not any(as_chat(cell) or _is_more_than_a_number(cell) for cell in self._cells[_key(name)]):
                raise self._unclear(f"{name!r} holds neither text nor messages with a role and a content. ")
        if len(names) > 2:
            raise FxqError("A sample is one text or a pair. Give --column once or twice.")
        return list(map(_key, names))

    def guessed(self, *, for_chat: bool) -> tuple[list[str], bool]:
        """The columns of a sample, and whether they make a chat. Of a text and a chat, the model decides."""
        chat, text = self._of_a_chat(), self._usual()
        if chat and (for_chat or not text):
            return chat, True
        if chosen := text or self._only():
            return chosen, False
        raise self._unclear()

    def samples(self, names: Sequence[str], *, is_chat: bool) -> list[Sample]:
        """Of the rows that have one. A column of messages always makes a chat."""
        is_chat = is_chat or any(self._mostly(name, as_chat) for name in names)
        rows = ([self._value(row.get(name), name) for name in names] for row in map(_flattened, self._rows))
        if is_chat:
            return [chat for cells in rows if (chat := _chat(dict(zip(names, cells, strict=True))))]
        return [tuple(cells) for cells in rows if all(cell and isinstance(cell, str) for cell in cells)]

    def _of_a_chat(self) -> list[str]:
        usable = {*self._chats, *self._texts}

        def among(names: Sequence[str]) -> list[str]:
            return [name for name in names if name in usable]

        system, prompt = among(_SYSTEM_PROMPTS)[:1], among(_PROMPTS)[:1]
        if len(whole := [name for name in self._chats if name in _CHATS]) == 1:
            return system + whole
        if prompt and len(response := among(_RESPONSES)) == 1:
            return [*system, *prompt, *(name for name in among(_CONTEXTS) if name not in prompt), *response]
        return system + self._chats if len(self._chats) == 1 else []

    def _usual(self) -> list[str]:
        fitting = [names for names in _USUAL if set(names) <= set(self._texts)]
        return list(fitting[0]) if fitting and all(set(names) <= set(fitting[0]) for names in fitting) else []

    def _only(self) -> list[str]:
        """The one column of text, unless it seems to describe samples that lie elsewhere, or the header is amiss."""
        candidates = [name for name in self._texts if not _NOT_SAMPLES.fullmatch(name)]
        if len(candidates) != 1:
            return []
        [name] = candidates
        cells, others = self._cells[name], [other for other in self.names if other != name]
        nested = [cell for other in others for cell in self._cells[other] if isinstance(cell, list | dict)]
        is_category = others and 2 * len(set(map(str, cells))) <= len(cells) and all(map(_is_short, cells))
        is_beside_samples = is_category or _characters(nested) > _characters(cells)
        return [] if is_beside_samples or any(map(self._is_misnamed, others)) else [name]

    def _is_misnamed(self, name: str) -> bool:
        """Without a header, a column of numbers is named by one. Below a title, its real name is its first cell."""
        first, *rest = self._cells[name] or [None]
        is_below_title = _is_text(first) and bool(rest) and not any(map(_is_text, rest))
        return bool(_NUMBER.fullmatch(name)) or is_below_title

    def _mostly(self, name: str, fits: Callable[[Any], object]) -> bool:
        return 2 * sum(bool(fits(cell)) for cell in self._cells[name]) > len(self._cells[name])

    def _value(self, cell: Any, name: str) -> Any:
        """A text or a chat."""
        if chat := as_chat(cell):
            return chat
        if cell and isinstance(cell, list | dict):
            raise self._unclear(f"{name!r} holds {str(cell)[:60]}, which is neither text nor a list of messages. ")
        return "" if cell in (None, [], {}) else well_formed(str(cell))

    def _unclear(self, cause: str = "") -> FxqError:
        listed = ", ".join(repr(name[:40]) for name in self.names[:20])
        return FxqError(
            f"Cannot tell which column of {self._path} holds the text. {cause}It names {listed}. Choose one with "
            "--column, or two for pairs. If those are no names, start the file with the header, and no title."
        )


def _chat(cells: dict[str, Any]) -> Chat | None:
    """Of an optional system prompt, and then messages, or what the user says and the response."""
    system = [turn("system", text) for name in _SYSTEM_PROMPTS if (text := cells.pop(name, None))]
    *prompts, last = cells.values()
    if not (last and (not prompts or prompts[0])):
        return None
    said = prompts[0] if prompts and isinstance(prompts[0], list) else []
    if texts := [prompt for prompt in prompts if prompt and isinstance(prompt, str)]:
        said = [*said, turn("user", "\n\n".join(texts))]
    if isinstance(last, str):
        last = [turn("assistant" if said else "user", last)]
    chat = last if last[0]["role"] != "assistant" else said + last  # a preferred answer may repeat the prompt
    return chat if chat[0]["role"] == "system" else system + chat


def _flattened(row: Row, prefix: str = "") -> Row:
    flat = {prefix + _key(name): cell.strip() if isinstance(cell, str) else cell for name, cell in row.items()}
    for name, cell in list(flat.items()):
        if isinstance(cell, dict):
            flat |= _flattened(cell, f"{name}.")
    return flat


def _key(name: str) -> str:
    return name.strip().lower()


def _is_text(cell: Any) -> bool:
    return isinstance(cell, str) and not _NOT_TEXT.fullmatch(cell)


def _is_more_than_a_number(cell: Any) -> bool:
    """A column that the user names may hold sums or codes."""
    return isinstance(cell, str) and not _NUMBER.fullmatch(cell)


def _is_short(cell: Any) -> bool:
    return len(str(cell)) <= _LONGEST_CATEGORY and len(str(cell).split()) <= _MOST_WORDS_IN_A_CATEGORY


def _characters(value: Any) -> int:
    """Of all the text in it."""
    if isinstance(value, list | dict):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
