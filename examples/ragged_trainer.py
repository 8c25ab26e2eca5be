"""Fine-tune MiniLM with `Trainer` and no padding. It learns which of two modules a docstring comes from."""

import math
import os
import random
import sys
import tempfile

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

from torchgauge.ragged import TokenCollator, fallbacks

NAME = "sentence-transformers/all-MiniLM-L6-v2"
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)

samples = [
    {**tokenizer(function.__doc__, truncation=True, max_length=48), "label": label}
    for label, module in enumerate([math, os])
    for function in list(filter(callable, vars(module).values()))[:50]
    if function.__doc__
]
random.shuffle(samples)


def accuracy(prediction):
    return {"accuracy": float((prediction.predictions.argmax(1) == prediction.label_ids).mean())}


with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, num_train_epochs=1, learning_rate=2e-4, save_strategy="no", report_to=[]
    )
    trainer = Trainer(model, arguments, TokenCollator(), samples[20:], samples[:20], compute_metrics=accuracy)
    with fallbacks() as slow:
        trainer.train()
        score = trainer.evaluate()["eval_accuracy"]
sys.stdout.write(f"accuracy {score:.2f}, with {slow.total()} operations run item by item\n")
