"""Run a chat model on 4-bit weights in PyTorch. Needs the `transformers` extra, and downloads 270 MB."""

import pydoc_data.topics

import torch
import transformers

import fxq

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)

# Any typical text will do for calibration. Python's own manual is at hand.
text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:40_000]
windows = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0, : 16 * 256].view(16, 256)

fxq.quantize(model, windows.split(2), scheme="w4").convert().save("smol.fxq")

converted = fxq.load("smol.fxq")
print(converted.summary())
chat = transformers.pipeline("text-generation", converted, tokenizer=tokenizer)
answer = chat([{"role": "user", "content": "Why is the sky blue?"}], max_new_tokens=40)
print(answer[0]["generated_text"][-1]["content"])
