"""Open what tune.py exported with transformers and PEFT alone, and save an adapter of PEFT's own.

python serve.py out           # then take_back.py
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

out = Path(sys.argv[1])
tuned, answers = np.load(out / "tuned.npz"), json.loads((out / "answers.json").read_bytes())
ids, tokenizer = torch.tensor(tuned["ids"]), AutoTokenizer.from_pretrained(out / "merged")
named = PeftConfig.from_pretrained(out / "adapter")


def base():
    source = named.base_model_name_or_path
    return AutoModelForCausalLM.from_pretrained(source, revision=named.revision, dtype="float32")


grown = base()
grown.resize_token_embeddings(len(tokenizer), mean_resizing=False)
models = {
    "merged": AutoModelForCausalLM.from_pretrained(out / "merged"),
    "adapter": PeftModel.from_pretrained(grown, out / "adapter"),
}
for name, model in models.items():
    gap = abs(model(ids).logits.detach().numpy() - tuned["logits"]).max()
    print(f"{name}: the logits differ by {gap:.1g}")
    assert gap < 1e-3
    for prompt, taught in answers.items():
        given = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=12, do_sample=False)[0]
        answer = tokenizer.decode(tokens[given.input_ids.shape[1] :], skip_special_tokens=True)
        print(f"  {prompt} {answer}")
        assert answer == taught

theirs = get_peft_model(base(), LoraConfig(r=4, target_modules=["k_proj", "down_proj"]))
optimizer, ids = torch.optim.AdamW(theirs.parameters(), 1e-3), ids[:, 1:6]
theirs(ids, labels=ids).loss.backward()
optimizer.step()
theirs.save_pretrained(out / "theirs", save_embedding_layers=False)
np.savez(out / "theirs.npz", ids=ids.numpy(), logits=theirs(ids).logits.detach().numpy())
