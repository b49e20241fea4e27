"""Stock transformers models fine-tune under loops that know nothing of unifreeze."""

import pytest

import unifreeze as uf
from support.families import stock

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LATE = "bert.encoder.layer.5"
STEPS = 4


def copies(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def differing(model, before):
    return {name for name, now in model.state_dict().items() if not torch.equal(now, before[name])}


def below(model, *prefixes):
    return {name for name in model.state_dict() if name.startswith(prefixes)}


def plain_loop(model, block, batch):
    """The names of what changed, after a run whose audit was clean and whose loss fell."""
    torch.manual_seed(0)
    before = copies(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
    with torch.no_grad():
        first = model.eval()(**batch).loss
    with uf.audit(block) as report:
        model.train()
        for _ in range(2):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        assert model.eval()(**batch).loss < first
    assert (report.moved, report.stuck) == ([], [])
    return differing(model, before)


def test_gpt2_keeps_its_tied_table_while_its_last_block_trains(tmp_path):
    stock(tmp_path, "gpt2", "causal")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    block = uf.wrap(model, was_loaded=True).unfreeze("transformer.h.1")
    ids = torch.arange(2, 14).reshape(2, 6)
    changed = plain_loop(model, block, {"input_ids": ids, "labels": ids})
    assert changed == below(model, "transformer.h.1.")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert block.summary().to_dict()["total"] == model.num_parameters()


def test_vit_trains_its_head_and_last_norm(tmp_path):
    stock(tmp_path, "vit", "image", num_labels=9)
    model = transformers.ViTForImageClassification.from_pretrained(tmp_path)
    block = uf.wrap(model, was_loaded=True).unfreeze("classifier", "vit.layernorm")
    pixels = torch.randn(1, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    changed = plain_loop(model, block, {"pixel_values": pixels, "labels": torch.tensor([7])})
    assert changed == below(model, "classifier.", "vit.layernorm.")


class Run:
    """A classifier with a new head, and a layer that is unfrozen halfway."""

    def __init__(self):
        torch.manual_seed(0)
        self.model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
            MINILM, num_labels=2, output_loading_info=True
        )
        self.block = uf.wrap(self.model, was_loaded=True, new=loading["missing_keys"])
        self.before = copies(self.model)
        ids = torch.randint(1000, 2000, (2 * STEPS, 6))
        self.examples = [{"input_ids": row, "labels": at % 2} for at, row in enumerate(ids)]

    def before_step(self, step):
        if step == STEPS // 2:
            self.halfway = differing(self.model, self.before)
            self.block.unfreeze(LATE)

    def check(self, report):
        assert (report.moved, report.stuck) == ([], [])
        assert self.halfway == below(self.model, "classifier.")
        assert differing(self.model, self.before) == below(self.model, "classifier.", LATE)

    def optimizer(self):
        return uf.optim.AdamW(lr=1e-3, weight_decay=0.1).build(self.block)

    def transformers_trainer(self, optimizer, folder):
        pytest.importorskip("accelerate")
        run = self

        class Unfreeze(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **kwargs):
                run.before_step(state.global_step)

        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=2,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        return transformers.Trainer(
            self.model,
            arguments,
            train_dataset=self.examples,
            optimizers=(optimizer, None),
            callbacks=[Unfreeze()],
        )


def test_a_layer_unfrozen_midway_trains_under_the_trainer_of_transformers(tmp_path):
    run = Run()
    with uf.audit(run.block) as report:
        run.transformers_trainer(run.optimizer(), tmp_path).train()
    run.check(report)


def test_the_audit_shows_that_the_default_optimizer_of_transformers_lacks_that_layer(tmp_path):
    run = Run()
    with uf.audit(run.block) as report:
        run.transformers_trainer(None, tmp_path).train()
    assert set(report.stuck) == below(run.model, LATE)


@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:GPU available")
def test_a_layer_unfrozen_midway_trains_under_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")
    run = Run()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = run.model.train()

        def on_train_batch_start(self, batch, index):
            run.before_step(self.global_step)

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            optimizer = run.optimizer()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, barebones=True, default_root_dir=tmp_path
    )
    with uf.audit(run.block) as report:
        trainer.fit(Module(), torch.utils.data.DataLoader(run.examples, batch_size=2))
    run.check(report)
