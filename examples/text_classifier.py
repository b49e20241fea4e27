"""A text classifier on any engine: a frozen MiniLM, LoRA on its attention, and a new head.

Usage: python text_classifier.py [--engine torch|jax|mxnet]
"""

import argparse

import numpy as np
from transformers import AutoTokenizer

import unifreeze as uf

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TRAIN = {
    "billing": [
        "I was charged twice this month.",
        "Where can I download my invoice?",
        "Please refund my last payment.",
        "My card was declined at checkout.",
    ],
    "delivery": [
        "My parcel has not arrived.",
        "The courier left the box in the rain.",
        "Can I change the shipping address?",
        "Tracking has not moved for a week.",
    ],
    "account": [
        "I forgot my password.",
        "The login page rejects my email.",
        "How do I delete my profile?",
        "Two-factor codes never work.",
    ],
}
UNSEEN = ["Why is the price on my receipt so high?", "The package is late.", "I cannot sign in."]

parser = argparse.ArgumentParser(description="Fine-tune a small text classifier.")
parser.add_argument("--engine", help="by default, the first that is installed")
engine = parser.parse_args().engine or uf.engines()[0]

tokenizer = AutoTokenizer.from_pretrained(MODEL)


def encode(texts):
    return dict(tokenizer(texts, padding=True, truncation=True, return_tensors="np"))


classes = list(TRAIN)
x = encode([text for name in classes for text in TRAIN[name]])
y = np.array([label for label, name in enumerate(classes) for _ in TRAIN[name]])

encoder = uf.load(MODEL, engine=engine)  # pretrained, so frozen
head = uf.nn.Linear(384, len(classes))
net = uf.build(uf.nn.Sequential(encoder=encoder, pool=uf.nn.Pool("mean"), head=head))
uf.recipes.lora(net, ["*.query", "*.value"], rank=4)
print(net.summary())

optimizer = uf.optim.AdamW(lr=1e-3, groups={"head": {"lr": 1e-2}}, no_decay=uf.role("bias"))
with uf.audit(net, fail_on=("moved", "stuck")):
    for metrics in uf.Trainer(net, optimizer=optimizer).fit((x, y), epochs=8):
        print(f"epoch {metrics['epoch']}: loss {metrics['loss']:.3f}")

uf.recipes.merge(net)  # a plain BERT again, with no extra cost at inference
for text, label in zip(UNSEEN, net.predict(**encode(UNSEEN)).argmax(-1), strict=True):
    print(f"{classes[label]:>8}: {text}")
