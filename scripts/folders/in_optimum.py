"""Runs the folders of scripts/check-folders in Optimum and sentence-transformers, beside the float models."""

import sys
from pathlib import Path

import transformers
from optimum import onnxruntime as optimum
from scipy.io import wavfile
from scipy.signal import resample_poly
from sentence_transformers import SentenceTransformer

OUT = Path(sys.argv[1])
SENTENCES = ["The house is wonderful.", "A dog runs along the beach in the early morning."]


def generated(loader, folder: str, tokenizer, inputs) -> list[str]:
    made = loader.from_pretrained(OUT / folder).generate(**inputs, max_new_tokens=16, do_sample=False)
    texts = tokenizer.batch_decode(made, skip_special_tokens=True)
    print(f"Optimum, {folder}: {texts}")
    return texts


tokenizer = transformers.AutoTokenizer.from_pretrained(OUT / "decoder", padding_side="left")
inputs = tokenizer(["The capital of France is", "One, two, three, four, five,"], padding=True, return_tensors="pt")
first, second = generated(optimum.ORTModelForCausalLM, "decoder", tokenizer, inputs)
assert "Paris" in first and "six" in second

for folder, word in (("t5", "Hund"), ("flan", "Strand")):  # Optimum guesses the width of flan's heads wrongly
    tokenizer = transformers.AutoTokenizer.from_pretrained(OUT / folder)
    inputs = tokenizer(
        [f"translate English to German: {text}" for text in SENTENCES], padding=True, return_tensors="pt"
    )
    first, second = generated(optimum.ORTModelForSeq2SeqLM, folder, tokenizer, inputs)
    assert "Haus" in first and word in second

processor, (rate, sound) = (
    transformers.AutoProcessor.from_pretrained(OUT / "whisper"),
    wavfile.read(OUT / "question.wav"),
)
inputs = processor(resample_poly(sound / 2**15, 16000, rate), sampling_rate=16000, return_tensors="pt")
[heard] = generated(optimum.ORTModelForSpeechSeq2Seq, "whisper", processor, {**inputs, "language": "en"})
assert "weather" in heard

original = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
embeddings = SentenceTransformer(str(OUT / "encoder"), backend="onnx").encode(SENTENCES)
cosines = original.similarity_pairwise(original.encode(SENTENCES), embeddings)
print(f"sentence-transformers, through Optimum: cosines with float of {cosines.tolist()}")
assert cosines.min() > 0.99
