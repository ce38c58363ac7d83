"""Under the transformers Trainer. The oracle is the float model's loss."""

import pytest
import torch
import transformers

import fxq
from tests.support import small_bert, tiny_decoder


def trainer_for(model, rows, folder, **options):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, max_steps=1, learning_rate=0, use_cpu=True, **quiet, **options)
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


def test_a_language_model_gets_the_loss_that_it_does_in_float(tmp_path):
    model, ids = tiny_decoder("llama", tie_word_embeddings=True), torch.randint(3, 100, (4, 12))
    rows = [{"input_ids": row, "labels": row.where(torch.arange(12) < 2 + 3 * n, -100)} for n, row in enumerate(ids)]
    trainable = fxq.prepare_qat(model, [ids], scheme="w8", effort="fast").configure(enabled=False)
    for options in (
        {"label_smoothing_factor": 0.1},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},  # rows count by their tokens
    ):
        expected, actual = (trainer_for(one, rows, tmp_path, **options).train() for one in (model, trainable))
        assert actual.training_loss == pytest.approx(expected.training_loss, rel=1e-5)


def test_labels_of_any_name_give_an_evaluation_loss(tmp_path):
    model, ids = small_bert("BertForQuestionAnswering"), torch.randint(100, (4, 12))
    rows = [{"input_ids": row, "start_positions": 2, "end_positions": 5} for row in ids]
    trainable = fxq.prepare_qat(model, [ids], scheme="w8", effort="fast")
    expected, actual = (trainer_for(one, rows, tmp_path).evaluate()["eval_loss"] for one in (model, trainable))
    assert actual == pytest.approx(expected, rel=0.02)
