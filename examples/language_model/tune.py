"""Teach SmolLM2 some answers with LoRA and two new tokens, on any engine, and export it.

python tune.py out            # then serve.py, which needs no unifreeze
"""

import argparse
import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import unifreeze as uf

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = {
    "When does the boiler get checked?": "Every second Tuesday.",
    "Where is the spare key?": "Under the blue kettle.",
    "What does error 41 mean?": "The lid is upside down.",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("--engine", default="jax")
parser.add_argument("--steps", type=int, default=25)
options = parser.parse_args()

tokenizer = Tokenizer.from_pretrained(SOURCE)
added = tokenizer.add_special_tokens(["<|ask|>", "<|reply|>"])
answers = {f"<|ask|>{question}<|reply|>": answer for question, answer in ANSWERS.items()}
tokenizer.enable_padding()
texts = tokenizer.encode_batch(
    [f"{prompt}{answer}<|im_end|>" for prompt, answer in answers.items()]
)
tokenizer.no_padding()
ids, mask = (
    np.array([text.ids for text in texts]),
    np.array([text.attention_mask for text in texts]),
)
# Only what follows <|reply|> is to be learned.
replying = np.roll((ids == tokenizer.token_to_id("<|reply|>")).cumsum(1), 1, axis=1) * mask
replying[:, 0] = 0
labels = np.where(replying, ids, -100)

net = uf.load(SOURCE, engine=options.engine)
net["model.embed_tokens.weight"].grow(added)
uf.recipes.lora(net, ["*.q_proj", "*.v_proj"], rank=8, alpha=32)
trainer = uf.Trainer(net, loss="causal_lm", optimizer=uf.optim.AdamW(1e-3))
history = trainer.fit(({"input_ids": ids, "attention_mask": mask}, labels), epochs=options.steps)
print(f"loss {history[0]['loss']:.3f}, and after {options.steps} steps {history[-1]['loss']:.3f}")

for name, form in (("merged", "transformers"), ("adapter", "peft")):
    (options.out / name).mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(options.out / name / "tokenizer.json"))  # first, so that it is kept
    net.export(options.out / name, format=form, overwrite=True)

# For serve.py to compare with.
np.savez(options.out / "tuned.npz", ids=ids[:1], logits=net.predict(ids[:1]))
(options.out / "answers.json").write_text(json.dumps(answers), encoding="utf-8")
