"""Put the adapter that PEFT trained in serve.py on SmolLM2, on any engine.

python take_back.py out [ENGINE]
"""

import sys
from pathlib import Path

import numpy as np

import unifreeze as uf

out, engine = Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else "jax"
net = uf.load("HuggingFaceTB/SmolLM2-135M-Instruct", engine=engine, dtype="auto")
uf.recipes.load_adapter(net, out / "theirs")

theirs = np.load(out / "theirs.npz")
gap = abs(net.predict(theirs["ids"]) - theirs["logits"]).max()
print(f"PEFT's adapter on {engine}: the logits differ by {gap:.1g}")
assert gap < 1e-3
