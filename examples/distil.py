"""Distil a frozen MiniLM teacher into a small student with a gated head, on every engine.

The same code runs on each engine that is installed, and their losses are compared.
"""

import numpy as np
from transformers import AutoTokenizer

import unifreeze as uf
from unifreeze import nn, ops

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ["a payment or a bill", "a parcel on its way", "signing in to an account"]
TEXTS = [
    "I was charged twice this month.",
    "Where can I download my invoice?",
    "My parcel has not arrived.",
    "The courier left the box in the rain.",
    "I forgot my password.",
    "The login page rejects my email.",
]
STEPS, TEMPERATURE = 20, 2.0


class Teacher(nn.Module):
    """Scores each text by its likeness to the topics."""

    def __init__(self, encoder, topics):
        self.encoder, self.pool = encoder, nn.Pool("mean")
        self.topics = nn.Weight(topics.shape, topics, constant=True)

    def embed(self, input_ids, attention_mask):
        x = self.pool(self.encoder(input_ids, attention_mask), attention_mask)
        return x / ops.sqrt(ops.sum(x * x, axis=-1, keepdims=True))

    def forward(self, input_ids, attention_mask):
        return 20 * self.embed(input_ids, attention_mask) @ self.topics.T


class Gated(nn.Module):
    def __init__(self, width, classes):
        self.gate, self.out = nn.Linear(width, width), nn.Linear(width, classes)
        self.scale = nn.Weight((width,), init=1.0)

    def forward(self, x):
        return self.out(x * ops.sigmoid(self.gate(x)) * self.scale)


def distil(logits, teacher):
    wanted = ops.softmax(teacher / TEMPERATURE, axis=-1)
    return -ops.sum(wanted * ops.log_softmax(logits / TEMPERATURE, axis=-1), axis=-1)


tokenizer = AutoTokenizer.from_pretrained(MODEL)
topics, texts = (
    dict(tokenizer(each, padding=True, return_tensors="np", return_token_type_ids=False))
    for each in (TOPICS, TEXTS)
)


def train(engine):
    encoder = uf.load(MODEL, engine=engine)
    anchors = uf.build(nn.Sequential(encoder, nn.Pool("mean"))).predict(**topics)
    anchors /= np.linalg.norm(anchors, axis=1, keepdims=True)
    scores = uf.build(Teacher(encoder, anchors)).predict(**texts)
    parts = nn.Embedding(tokenizer.vocab_size, 16), nn.Pool("mean"), Gated(16, len(TOPICS))
    student = uf.build(nn.Sequential(*parts), engine=engine)
    rate = uf.optim.cosine_decay(0.05, STEPS, warmup=2)
    trainer = uf.Trainer(student, loss=distil, optimizer=uf.optim.AdamW(rate))
    losses = [float(trainer.step(texts, scores)) for _ in range(STEPS)]
    agreed = (student.predict(**texts).argmax(1) == scores.argmax(1)).sum()
    print(
        f"{engine}: loss {losses[0]:.4f} to {losses[-1]:.4f}, agreeing on {agreed} of {len(TEXTS)}"
    )
    return losses


gap = np.ptp([train(engine) for engine in uf.engines()], axis=0).max()
print(f"The engines' losses differ by at most {gap:.1e}.")
assert gap < 1e-4
