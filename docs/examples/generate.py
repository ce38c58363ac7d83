"""From a name on the Hub to a folder, and a chat with it in onnxruntime-genai. Name a folder to use one that exists."""

import sys
from pathlib import Path

import onnxruntime_genai as genai
import transformers

import fxq

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
folder = Path(sys.argv[1] if len(sys.argv) > 1 else "smol")

if not folder.exists():
    # Any English will do for a start. Text like that which the model will meet does better.
    text = "\n".join(page.read_text("utf-8") for page in sorted(Path(__file__).parents[1].glob("*.md")))
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids
    quantized = fxq.quantize(
        transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), ids.split(256, 1)[:16], scheme="w4"
    )
    print(quantized.summary())
    quantized.export(f"{folder}/")

model = genai.Model(str(folder))
tokenizer, parameters = genai.Tokenizer(model), genai.GeneratorParams(model)
parameters.set_search_options(max_length=96, do_sample=False)
prompt = tokenizer.encode(
    tokenizer.apply_chat_template('[{"role": "user", "content": "What is the capital of France?"}]')
)
generator = genai.Generator(model, parameters)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
print(answer := tokenizer.decode(generator.get_sequence(0)[len(prompt) :]))
