"""From texts, pairs and chats to the batches of a transformers model."""

import textwrap
from collections.abc import Sequence
from typing import Any

import torch

from fxq.cli.chats import Chat
from fxq.cli.reading import Reading, counted
from fxq.cli.sampling import batched, packed, spread, windows
from fxq.cli.texts import Texts
from fxq.errors import FxqError, first_line
from fxq.generative.caches import context_length

_MOST_TOKENS, _CHARACTERS_FOR_A_TOKEN = 512, 4
_MOST_WINDOWS, _MOST_PACKED_CHATS = 32, 1024


class Tokenizing:
    """Lays out `texts` as the model will meet them."""

    def __init__(self, model: Any, tokenizer: Any, texts: Texts) -> None:
        self._model, self._tokenizer, self._texts = model, tokenizer, texts
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self._length = min(tokenizer.model_max_length, context_length(model.config), _MOST_TOKENS)
        self._characters = self._length * _CHARACTERS_FOR_A_TOKEN
        self._are_chats = isinstance(texts.samples[0], list)
        self._uses_template = self._are_chats and bool(tokenizer.chat_template)  # which writes the special tokens

    def in_windows(self, samples: int) -> Reading:
        """For a model that continues text. One window a batch, since its logits are large."""
        count = min(samples, _MOST_WINDOWS)
        if self._are_chats:
            texts = ["\n".join(row) for row in self._rows(_MOST_PACKED_CHATS)]
            chats = self._tokenizer(texts, add_special_tokens=not self._uses_template, verbose=False)["input_ids"]
            tokens = (torch.tensor([window]) for window in packed(chats, count, self._length))
            batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in tokens]
        else:
            text = self._texts.whole or "\n".join(str(part) for row in self._texts.samples for part in row)
            batches = [self._encoded([(window,)]) for window in windows(text, count, self._characters)]
        return self._reading(batches, counted(len(batches), "window"))

    def in_batches(self, samples: int, batch_size: int) -> Reading:
        rows = self._rows(samples)
        if len(rows[0]) == 1 and len(rows) < samples and not self._uses_template:
            cuts = (textwrap.wrap(text, self._characters) if text[self._characters :] else [text] for (text,) in rows)
            rows = [(piece,) for pieces in cuts for piece in pieces]
        groups = batched(rows, samples, batch_size)
        return self._reading(map(self._encoded, groups), counted(sum(map(len, groups)), "sample"))

    def _rows(self, count: int) -> list[tuple[str, ...]]:
        """Texts or pairs. Without a template, a model that scores a response gets it in a pair with the prompt."""
        chosen: list[Any] = spread(self._texts.samples, count)
        if not self._are_chats:
            return chosen
        if self._model.can_generate() and self._model.config.is_encoder_decoder:  # it gives the response itself
            chosen = [chat[:-1] if chat[1:] and chat[-1]["role"] == "assistant" else chat for chat in chosen]
        if self._uses_template:
            return [(self._laid_out(chat),) for chat in chosen]
        contents = [tuple(message["content"] for message in chat) for chat in chosen]
        are_pairs = not self._model.can_generate() and all(len(parts) == 2 for parts in contents)
        return contents if are_pairs else [("\n".join(parts),) for parts in contents]

    def _laid_out(self, chat: Chat) -> str:
        try:
            is_open = chat[-1]["role"] == "user"
            return self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=is_open)
        except Exception as error:  # the template's own
            roles = ", ".join(message["role"] for message in chat[:8])
            raise FxqError(
                f"The model's chat template refuses a chat in {self._texts.place}, whose roles are {roles}: "
                f"{first_line(error)}. Give chats that it takes."
            ) from error

    def _encoded(self, rows: Sequence[tuple[str, ...]]) -> Any:
        return self._tokenizer(
            *map(list, zip(*rows, strict=True)),
            add_special_tokens=not self._uses_template,
            padding=len(rows) > 1,
            truncation=True,
            max_length=self._length,
            return_tensors="pt",
        )

    def _reading(self, batches: Any, amount: str) -> Reading:
        texts = self._texts
        if self._are_chats:
            layout = "through the chat template" if self._uses_template else "as plain text, for want of a template"
            source = f"{counted(len(texts.samples), 'chat')} in {texts.place}, {layout}"
        else:
            noun = "pair" if len(texts.samples[0]) == 2 else "line" if texts.whole else "text"
            source = f"{counted(len(texts.samples), noun)} in {texts.place}"
        return Reading(iter(batches), f"{amount} from {source}", texts.passed_over)
