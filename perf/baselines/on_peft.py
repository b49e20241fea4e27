"""PEFT's LoRA and trainable tokens, in the plain torch loop."""

from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from perf.baselines import Job, Weights
from perf.baselines.on_torch import Layers, Loop, Table, mean_token


def trainable_tokens(job: Job) -> Loop:
    config = peft.TrainableTokensConfig(target_modules=["embed"], token_indices=list(job.rows))
    return Loop(job, peft.get_peft_model(Table(Layers(job)), config).train())


def lora(job: Job, folder: Path, start: Weights) -> Loop:
    """Adapts the queries and values of a stock BERT. `start` holds each `lora_A` by its path."""
    rank = len(next(iter(start.values())))
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["query", "value"])
    bert = transformers.BertModel.from_pretrained(folder, add_pooling_layer=False)
    base = peft.get_peft_model(bert, config)
    for path, array in start.items():
        name = path.removeprefix("base.").replace("lora_A", "lora_A.default")
        bert.get_parameter(name).data = torch.tensor(array)
    return Loop(job, Classifier(base, Layers(job).linear("fc")).train())


class Classifier(torch.nn.Module):
    def __init__(self, base: Any, fc: Any) -> None:
        super().__init__()
        self.base, self.fc = base, fc

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        hidden = self.base(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return self.fc(mean_token(hidden, attention_mask))


class CausalLoop:
    """A stock language model with its own loss. `start` holds each `lora_A` by its path."""

    def __init__(self, source: str, start: Weights, lr: float) -> None:
        rank = len(next(iter(start.values())))
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["q_proj", "v_proj"])
        base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        self.native = peft.get_peft_model(base, config).train()
        for path, array in start.items():
            name = path.replace("lora_A", "lora_A.default")
            base.get_parameter(name).data = torch.tensor(array, dtype=torch.float32)
        trained = [tensor for tensor in base.parameters() if tensor.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, lr, fused=True)

    def step(self, x: Any, y: Any) -> float:
        loss = self.native(torch.from_numpy(x), labels=torch.from_numpy(y), use_cache=False).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()

    def wait(self) -> None:
        pass
