"""Fine-tunes a language model on the Python language reference, with a plain Trainer.

The text ships with Python, so only the model is downloaded.
"""

import argparse
import time
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--length", type=int, default=32, help="tokens in a sample")
parser.add_argument("--output", default="finetuned")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(arguments.model)

text = " ".join(word for name in sorted(topics) for word in topics[name].split())
tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
samples = [{"input_ids": each, "labels": each} for each in tokens.split(arguments.length)[:-1]]

settings = TrainingArguments(
    arguments.output,
    max_steps=arguments.steps,
    per_device_train_batch_size=2,
    logging_steps=1,
    save_strategy="no",
)
trainer = Trainer(model, settings, train_dataset=samples, processing_class=tokenizer)
trainer.train()
trainer.save_model()
time.sleep(1)  # the Trainer keeps gloo's threads alive, and they must be idle when Python ends
