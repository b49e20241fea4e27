"""Teach a stock distilgpt2 three new tokens, and leave every other value bit-identical."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import unifreeze as uf

MODEL = "distilbert/distilgpt2"
TEXTS = [
    "The capital of France is<paris>, on the river Seine.",
    "The capital of Japan is<tokyo>, the largest city in Asia.",
    "The capital of Egypt is<cairo>, on the banks of the Nile.",
]

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(MODEL)
block = uf.wrap(model, was_loaded=True)  # pretrained, so frozen

table = block["transformer.wte.weight"]  # tied to lm_head.weight, and it stays so
old = table.numpy()
table.grow(tokenizer.add_tokens(["<paris>", "<tokyo>", "<cairo>"]))  # the new rows train
print(block.summary(depth=2))

batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
trainer = uf.Trainer(block, loss="model", optimizer=uf.optim.AdamW(lr=3e-3, weight_decay=0.1))
for step in range(15):
    print(f"step {step}: loss {float(trainer.step(batch)):.3f}")

assert table.numpy()[: len(old)].tobytes() == old.tobytes()
assert model.lm_head.weight is model.transformer.wte.weight
for country in ("France", "Japan", "Egypt"):
    prompt = f"The capital of {country} is"
    with torch.no_grad():
        logits = model(**tokenizer(prompt, return_tensors="pt")).logits
    print(prompt, tokenizer.decode(logits[0, -1].argmax()))
