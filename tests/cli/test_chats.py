"""Chats reach the model as its template lays them out, however the data set writes them."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers

import fxq
from fxq.cli.data import DataOptions, read_data
from fxq.cli.models import load_model
from fxq.cli.sampling import packed
from fxq.cli.texts import read_texts
from tests.support import small_bert, tiny_decoder

SYSTEM, USER, ASSISTANT = (
    {"role": role, "content": content}
    for role, content in (("system", "be brief"), ("user", "why"), ("assistant", "because"))
)
SHARE_GPT = [{"from": "human", "value": "why"}, {"from": "gpt", "value": "because"}]
WORDS = ["?", "<s>", "</s>", "system", "user", "assistant", "be", "brief", "why", "because"]
TEMPLATE = "<s> {% for message in messages %}{{ message.role }} {{ message.content }} </s> {% endfor %}"


def saved(tmp_path, rows):
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize(
    ("row", "chat"),
    [
        ({"messages": [SYSTEM, USER, ASSISTANT], "prompt": "why", "source": "wiki"}, [SYSTEM, USER, ASSISTANT]),
        ({"conversations": SHARE_GPT, "source": "wiki"}, [USER, ASSISTANT]),
        ({"dialogue": SHARE_GPT, "system": "be brief"}, [SYSTEM, USER, ASSISTANT]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "why"}]}]}, [USER]),
        ([USER, ASSISTANT], [USER, ASSISTANT]),
        ([USER | {"role": "User "}, {"role": "assistant", "content": None}], [USER, ASSISTANT | {"content": ""}]),
        ({"prompt": "why", "response": "because", "topic": "science"}, [USER, ASSISTANT]),
        ({"system_prompt": "be brief", "question": "why", "response": "because"}, [SYSTEM, USER, ASSISTANT]),
        ({"instruction": "why", "input": "", "output": "because", "text": "### why because"}, [USER, ASSISTANT]),
        ({"instruction": "why", "input": "so", "output": "because"}, [USER | {"content": "why\n\nso"}, ASSISTANT]),
        ({"prompt": [SYSTEM, USER], "completion": [ASSISTANT]}, [SYSTEM, USER, ASSISTANT]),
        ({"prompt": "why", "chosen": [USER, ASSISTANT], "rejected": [USER, USER]}, [USER, ASSISTANT]),
    ],
)
def test_every_layout_gives_the_chat(row, chat, tmp_path):
    assert read_texts(saved(tmp_path, [row] * 2), [], for_chat=True).samples == [chat] * 2


def test_two_named_columns_are_a_chat_only_for_a_chat_model(tmp_path):
    path = saved(tmp_path, [{"said": "why", "heard": "because"}])
    assert read_texts(path, ["said", "heard"], for_chat=True).samples == [[USER, ASSISTANT]]
    assert read_texts(path, ["said", "heard"]).samples == [("why", "because")]


def test_chats_in_parquet_and_csv(tmp_path):
    chat = [USER | {"name": "Ann"}, ASSISTANT]
    pyarrow.parquet.write_table(pyarrow.table({"source": ["web"], "messages": [chat]}), tmp_path / "a.parquet")
    for name, cell in (("json.csv", json.dumps(chat)), ("pandas.csv", repr(chat))):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([("source", "messages"), ("web", cell)])
    assert read_texts(tmp_path, []).samples == [chat] * 3


def test_messages_of_an_unknown_form_do_not_leave_the_metadata_as_the_text(tmp_path):
    with pytest.raises(fxq.FxqError, match="which column"):
        read_texts(saved(tmp_path, [{"turns": [{"who": "me", "says": "why is that"}], "source": "wiki"}]), [])


def seen_by(model, template, tmp_path):
    """The text of each sample, and the words on what was read."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", "<s> $A </s> $B", [("<s>", 1), ("</s>", 2)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", chat_template=template)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    data = saved(tmp_path, [{"conversations": SHARE_GPT, "source": "wiki"}] * 8)
    reading = read_data(data, load_model(f"hf:{tmp_path / 'model'}"), DataOptions(samples=99, batch_size=4))
    return [" ".join(WORDS[token] for token in ids) for batch in reading.batches for ids in batch["input_ids"]], str(
        reading
    )


def test_a_decoder_gets_whole_chats_in_its_template(tmp_path):
    samples, said = seen_by(tiny_decoder("llama"), TEMPLATE, tmp_path)
    assert samples == [" ".join(["<s> user why </s> assistant because </s>"] * 2)] * 4
    assert "4 windows from 8 chats in the column 'conversations'" in said and "over the column 'source'" in said


def test_without_a_template_an_encoder_gets_pairs(tmp_path):
    samples, said = seen_by(small_bert(), None, tmp_path)
    assert samples == ["<s> why </s> because"] * 8 and "as plain text" in said


def test_a_template_may_refuse(tmp_path):
    with pytest.raises(fxq.FxqError, match=r"roles are user, assistant: .*Start with system"):
        seen_by(tiny_decoder("llama"), "{{ raise_exception('Start with system') }}", tmp_path)


def test_windows_start_with_a_chat_and_keep_the_end_of_a_long_one():
    assert packed([[index] * 3 for index in range(12)], 3, 4) == [[0, 0, 0, 1], [4, 4, 4, 5], [8, 8, 8, 9]]
    assert packed([list(range(100))], 3, 8) == [[0, 1, 94, 95, 96, 97, 98, 99]]
