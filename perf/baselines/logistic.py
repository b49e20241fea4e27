"""What people write in place of `unifreeze finetune`: frozen features and logistic regression.

`python -m perf.baselines.logistic MODEL DATA` prints the accuracy on the test part of the data.
"""

import csv
import sys
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

_BATCH = 32
_RESIZED, _CROP = 101, (2, 2, 98, 98)  # timm's steps for this ResNet, at 96 px
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)

Part = tuple[NDArray[np.float32], NDArray[np.generic]]  # features and labels


def of_texts(name: str, path: str) -> list[Part]:
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    with Path(path).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))

    def features(texts: list[str]) -> torch.Tensor:
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    def part(split: str) -> Part:
        texts = [row["text"] for row in rows if row["split"] == split]
        batches = [features(texts[at : at + _BATCH]) for at in range(0, len(texts), _BATCH)]
        labels = [row["label"] for row in rows if row["split"] == split]
        return torch.cat(batches).numpy(), np.array(labels)

    return [part("train"), part("test")]


def of_images(name: str, path: str) -> list[Part]:
    from huggingface_hub import hf_hub_download
    from PIL import Image
    from safetensors.numpy import load_file

    from perf.baselines import Job, on_torch

    weights = load_file(hf_hub_download(name, "model.safetensors"))
    model = on_torch.resnet(on_torch.Layers(Job("resnet", weights, lambda _: False, 0)))[:-1].eval()
    arrays = np.load(path)

    def features(images: NDArray[np.uint8]) -> torch.Tensor:
        large = [Image.fromarray(x).resize((_RESIZED, _RESIZED)).crop(_CROP) for x in images]
        pixels = (np.array(large, np.float32)[..., None] / 255 - _MEAN) / _STD
        return model(torch.from_numpy(pixels).permute(0, 3, 1, 2))

    def part(split: str) -> Part:
        images = arrays[f"x_{split}"]
        batches = [features(images[at : at + _BATCH]) for at in range(0, len(images), _BATCH)]
        return torch.cat(batches).numpy(), arrays[f"y_{split}"]

    return [part("train"), part("test")]


if __name__ == "__main__":
    _, name, path = sys.argv
    with torch.inference_mode():
        training, test = (of_texts if path.endswith(".csv") else of_images)(name, path)
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    print(classifier.fit(*training).score(*test))
