"""Padding under transformers' `Trainer`, which gives the plain run's weights."""

import pytest
import torch

import unifreeze as uf
from support.families import TEXT, library
from support.padding import SKIPPED, no_thresholds, padded, texts  # noqa: F401


def collate(rows):
    ids, mask = padded(rows), padded([[1] * len(row) for row in rows], fill=0)
    return {"input_ids": ids, "attention_mask": mask, "labels": (ids % 2).where(mask > 0, -100)}


def trained(folder, how, callback):
    transformers = library()

    class Penalised(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            output = model(**inputs)
            return output.loss + output.logits.square().mean()

    class Pooled(transformers.BertForTokenClassification):
        def forward(self, input_ids, attention_mask, labels):
            output = self.tagger(input_ids, attention_mask, labels=labels)
            return {"loss": output.loss + output.logits.square().mean()}

    class Looking(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            seen.append(part(**collate(texts()[:4])).logits.detach())

    seen = []
    torch.manual_seed(0)
    config = transformers.BertConfig(**TEXT)
    model = part = transformers.BertForTokenClassification(config)
    if how == "part":
        model = Pooled(config)
        model.tagger = part
    part.bert.embeddings.requires_grad_(False)
    callbacks = [callback(uf.wrap(part))] if callback else []
    callbacks.append(Looking())
    options = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.5,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    cls = Penalised if how == "own loss" else transformers.Trainer
    cls(model, options, data_collator=collate, train_dataset=texts(), callbacks=callbacks).train()
    return (part.state_dict(), seen), callbacks[0].plan if callback else ""


@pytest.mark.parametrize("how", ["stock", "own loss", "part"])
def test_masked_logits_are_skipped_only_where_the_trainer_takes_the_loss_alone(tmp_path, how):
    library()
    from unifreeze_torch.transformers import FreezeCallback

    (expected, _), (got, plan) = (trained(tmp_path, how, each) for each in (None, FreezeCallback))
    torch.testing.assert_close(got, expected)
    assert (SKIPPED in plan) == (how == "stock"), plan
