"""A gradual unfreeze under Lightning or transformers' Trainer, as a function and as a process."""

import pickle
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

import unifreeze as uf

EPOCHS, STEPS = 5, 4  # steps in an epoch
_numbers = torch.Generator().manual_seed(0)
X, Y = torch.randn(16, 5, generator=_numbers), torch.arange(16) % 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.lower, self.upper, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x, labels):
        logits = self.head(self.upper(self.lower(self.stem(x)).tanh()).tanh())
        return {"loss": nn.functional.cross_entropy(logits, labels)}


def schedule():
    """A layer joins, a second one joins in some rows, and the first one leaves again."""
    policies = uf.Policy().unfreeze("upper"), uf.Policy().unfreeze("lower", rows=[1, 2])
    return uf.Schedule({1: policies[0], 2: policies[1], 4: uf.Policy().freeze("upper")})


def by_hand():
    """The same run in plain torch."""
    model = Net().requires_grad_(False)
    model.stem.eval(), model.head.requires_grad_()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    for epoch in range(EPOCHS):
        model.upper.requires_grad_(1 <= epoch < 4), model.lower.requires_grad_(epoch >= 2)
        for x, y in zip(X.chunk(STEPS), Y.chunk(STEPS), strict=True):
            optimizer.zero_grad()
            model(x, y)["loss"].backward()
            for tensor in model.lower.parameters() if epoch >= 2 else ():
                tensor.grad[[0, 3, 4, 5, 6, 7]] = 0
            optimizer.step()
    return model.state_dict()


def _trainable(model):
    return [tensor for tensor in model.parameters() if tensor.requires_grad]


def lightning(
    folder, model, callback, stop=None, resume=None, processes=1, more=(), optimizer=None
):
    """`optimizer` makes one from the trainable tensors."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(*batch)["loss"]

        def configure_optimizers(self):
            if optimizer:
                return optimizer(_trainable(self))
            return torch.optim.AdamW(_trainable(self), 0.01, weight_decay=0)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=processes,
        strategy="ddp" if processes > 1 else "auto",
        max_epochs=stop or EPOCHS,
        callbacks=[callback, *more],
        **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False),
        enable_model_summary=False,
    )
    examples = torch.utils.data.TensorDataset(X, Y)
    sampler = torch.utils.data.DistributedSampler(examples, processes, trainer.global_rank, False)
    loader = torch.utils.data.DataLoader(examples, len(X) // STEPS // processes, sampler=sampler)
    trainer.fit(Module(), loader, ckpt_path=resume and folder / "stopped.ckpt")
    if stop:
        trainer.save_checkpoint(folder / "stopped.ckpt")


def transformers(
    folder, model, callback, stop=None, resume=None, processes=1, more=(), optimizer=None, **options
):
    import transformers

    # On two processes transformers 5.2 loads onto "cpu:0", which torch 2.6 does not know.
    torch.serialization.register_package(
        99 + len(torch.serialization._package_registry),
        lambda storage: None,
        lambda storage, place: storage if place.startswith("cpu:") else None,
    )

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **given):
            if stop and state.global_step == stop * STEPS - 1:  # within an epoch
                control.should_save = control.should_training_stop = True

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=len(X) // STEPS // processes,
        train_sampling_strategy="sequential",
        learning_rate=0.01,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
        **{"save_strategy": "no"} | options,
    )
    examples = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
    callbacks = [callback, Stop(), *more]
    optimizers = optimizer and optimizer(_trainable(model)), None
    trainer = transformers.Trainer(
        model, arguments, None, examples, examples, callbacks=callbacks, optimizers=optimizers
    )
    trainer.train(resume_from_checkpoint=resume)


def run(host, folder, **options):
    module = __import__(f"unifreeze_torch.{host}", fromlist=["FreezeCallback"])
    block = uf.wrap(Net(), was_loaded=True, new="head")
    callback = module.FreezeCallback(block, schedule(), cache=(cache := uf.Cache()))
    with warnings.catch_warnings():
        for library in ("lightning", "transformers", "torch"):  # their advice on so small a run
            warnings.filterwarnings("ignore", module=library)
        globals()[host](Path(folder), block.native, callback, **options)
    return {
        "values": block.native.state_dict(),
        "flags": block.get_trainable(),
        "report": vars(callback.report),
        "hits": cache.hits,
        "plan": callback.plan,
    }


if __name__ == "__main__":
    host, folder, processes, *phases = sys.argv[1:]
    for phase in phases:
        options = {"whole": {}, "stop": {"stop": 3}, "resume": {"resume": True}}[phase]
        result = run(host, folder, processes=int(processes), **options)
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        Path(folder, f"{phase}-{rank}.pickle").write_bytes(pickle.dumps(result))
        if torch.distributed.is_initialized():  # no rank resumes or exits while another saves
            torch.distributed.barrier()
    if torch.distributed.is_initialized():  # gloo's threads can abort a process as it exits
        torch.distributed.destroy_process_group()
