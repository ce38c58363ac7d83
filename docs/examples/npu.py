"""A pretrained sentence encoder, wholly on the integers of Qualcomm's NPU, checked on its simulator.

pip install '.[qnn,transformers]'  # the simulator needs Linux on x86-64
python docs/examples/npu.py [SENTENCES.txt]
"""

import sys
from pathlib import Path

from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import fxq

NAME = "sentence-transformers/all-MiniLM-L6-v2"
# Enough to try it. For a product, give a file of about a hundred lines like those that it will meet.
SENTENCES = [
    "The train to the coast leaves at half past nine.",
    "Could you turn the heating down a little?",
    "Two dogs are chasing a ball across the park.",
    "Shares fell sharply after the company cut its forecast.",
    "My phone no longer charges.",
    "She has played the cello since she was six, and now teaches it at a school in the north of the city.",
    "Add the onions and fry them until they are soft.",
    "Heavy rain is expected over the weekend.",
    "Where is the nearest pharmacy?",
    "The committee postponed its vote until March.",
    "A child is drawing a house with a red roof.",
    "I would like to cancel my order and get my money back.",
]


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1).to(states.dtype)
        return (states * mask).sum(1) / mask.sum(1)


def main() -> None:
    sentences = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines() if sys.argv[1:] else SENTENCES
    # The NPU takes fixed shapes: here, one sentence of 32 tokens.
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(sentences, padding="max_length", truncation=True, max_length=32, return_tensors="pt")
    batches = list(zip(tokens["input_ids"].split(1), tokens["attention_mask"].split(1), strict=True))

    quantized = fxq.quantize(Encoder().eval(), batches[2:], target="qnn-int", scheme="w8a16")
    print(quantized.summary())
    quantized.export("encoder.onnx")
    print(fxq.verify(quantized, "encoder.onnx", batches[:2]))


if __name__ == "__main__":
    main()
