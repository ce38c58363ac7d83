// Runs the folders of scripts/check-folders in transformers.js.
import assert from "node:assert";
import { readFileSync } from "node:fs";
import { pipeline } from "@huggingface/transformers";
import wavefile from "wavefile";

const out = process.argv[2];

async function check(task, folder, input, options, wanted) {
  const run = await pipeline(task, `${out}/${folder}`, { subfolder: "", dtype: "fp32", local_files_only: true });
  const text = JSON.stringify(await run(input, { max_new_tokens: 16, do_sample: false, ...options }));
  console.log(`transformers.js, ${folder}: ${text}`);
  assert.match(text, wanted);
}

await check("text-generation", "decoder", "The capital of France is", {}, /Paris/);
for (const folder of ["t5", "flan"]) {
  await check("text2text-generation", folder, "translate English to German: The house is wonderful.", {}, /Haus/);
}

const sound = new wavefile.WaveFile(readFileSync(`${out}/question.wav`));
sound.toBitDepth("32f");
sound.toSampleRate(16000);
await check("automatic-speech-recognition", "whisper", sound.getSamples(), { language: "en" }, /weather/);
