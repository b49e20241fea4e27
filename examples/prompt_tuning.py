"""Prompt tuning of a frozen MiniLM on any engine, with a loss of two logged parts.

Usage: python prompt_tuning.py [--engine NAME] [--model ID]

It writes the log to prompt-log/metrics.csv, and an adapter that PEFT opens to prompt-adapter/.
"""

import argparse

from transformers import AutoTokenizer

import unifreeze as uf
from unifreeze import ops

REVIEWS = {
    "A good day out.": "liked",
    "The food was good, and so was the view.": "liked",
    "I would come again.": "liked",
    "Friendly staff and a quiet room.": "liked",
    "A bad start to the day.": "disliked",
    "Dull, slow and far too long.": "disliked",
    "Never again.": "disliked",
    "The room was cold and the bed was bad.": "disliked",
}
CLASSES = ["disliked", "liked"]

parser = argparse.ArgumentParser(description="Prompt-tune a small text classifier.")
parser.add_argument("--engine", help="by default, the first that is installed")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
options = parser.parse_args()
cross_entropy = uf.losses.CrossEntropy()


def loss(logits, y):
    fit = cross_entropy(logits, y)
    size = ops.mean(ops.square(logits))  # keeps the model from growing too sure
    return {"loss": fit + 0.01 * size, "fit": fit, "size": size}


def remove_dropout(block):
    """Each engine draws its own dropout. Without any, all of them take the same steps."""
    for name, child in block.children().items():
        if name == "dropout":
            block.replace(name, uf.nn.Dropout(0.0))
        else:
            remove_dropout(child)


tokenizer = AutoTokenizer.from_pretrained(options.model)
labels = [CLASSES.index(label) for label in REVIEWS.values()]
texts = uf.data.Sequences(**tokenizer(list(REVIEWS)), labels=labels)

engine = options.engine or uf.engines()[0]
net = uf.load(options.model, engine=engine, task="sequence", classes=CLASSES)
remove_dropout(net)
uf.recipes.prompt_tuning(net, 8)
print("Training:", *(value.path for value in net.parameters() if value.trainable))

trainer = uf.Trainer(net, loss=loss, optimizer=uf.optim.AdamW(lr=1e-2))
trainer.fit(texts, epochs=10, batch_size=4, progress=True, log="prompt-log")
print(trainer.evaluate(texts))
net.export("prompt-adapter", format="peft", overwrite=True)
