"""Fine-tunes a language model on the text files in data/, and resumes from out/ if it can."""

import argparse
import time
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(arguments.model)

text = "\n".join(file.read_text("utf-8") for file in sorted(Path("data").glob("*.txt")))
tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
samples = [{"input_ids": each, "labels": each} for each in tokens.split(arguments.length)[:-1]]

settings = TrainingArguments(
    output_dir="out",
    max_steps=arguments.steps,
    per_device_train_batch_size=2,
    save_steps=arguments.save_every,
    save_total_limit=2,
)
last = get_last_checkpoint("out") if Path("out").is_dir() else None
print(f"resuming from {last}" if last else "starting afresh")
trainer = Trainer(model, settings, train_dataset=samples, processing_class=tokenizer)
trainer.train(resume_from_checkpoint=last)
trainer.save_model()
time.sleep(1)  # the Trainer keeps gloo's threads alive, and they must be idle when Python ends
