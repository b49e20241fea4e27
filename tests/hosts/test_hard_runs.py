"""The two `FreezeCallback`s with unusual optimizers, averages, PEFT and failures."""

import copy
import gc
import importlib
import types
import weakref

import pytest
import torch
from torch import nn

import unifreeze as uf
from support import hosts

lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:::transformers", "ignore:::torch"
)
both = pytest.mark.parametrize("host", ["lightning", "transformers"])
BEST = {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}


def loaded(model=None):
    return uf.wrap(model or hosts.Net(), was_loaded=True, new="head")


def callback_of(host, *args, **options):
    return importlib.import_module(f"unifreeze_torch.{host}").FreezeCallback(*args, **options)


def train(host, folder, block, schedule=None, **options):
    callback = callback_of(host, block, schedule)
    getattr(hosts, host)(folder, block.native, callback, **options)
    return block.native.state_dict()


def each_step(host, action):
    if host == "lightning":
        return lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: action())

    class Each(transformers.TrainerCallback):
        def on_step_end(self, *args, **given):
            action()

    return Each()


def adamw(cls=torch.optim.AdamW):
    return lambda tensors: cls(tensors, 0.01, weight_decay=0)


class Strict(torch.optim.AdamW):
    """It checks its groups before torch sees the state, as bitsandbytes' optimizers do."""

    def load_state_dict(self, state_dict):
        for own, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            assert len(own["params"]) == len(saved["params"])
        super().load_state_dict(state_dict)


class Nested(torch.optim.AdamW):
    """It has a format of its own."""

    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state_dict):
        [inner] = state_dict.values()
        super().load_state_dict(inner)


@both
@pytest.mark.parametrize("cls", [Strict, Nested])
def test_an_optimizer_that_loads_in_its_own_way_resumes_after_a_release(host, cls, tmp_path):
    for options in ({"stop": 3}, {"resume": True}):
        values = train(host, tmp_path, loaded(), hosts.schedule(), optimizer=adamw(cls), **options)
    torch.testing.assert_close(values, hosts.by_hand(), atol=2e-5, rtol=0)


def test_adagrad_trains_what_is_released(tmp_path):
    values = train("lightning", tmp_path, loaded(), hosts.schedule(), optimizer=torch.optim.Adagrad)
    assert not values["upper.weight"].equal(hosts.Net().upper.weight)


@pytest.fixture
def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield lambda tensors: ZeroRedundancyOptimizer(
        list(tensors), torch.optim.AdamW, lr=0.01, weight_decay=0
    )
    torch.distributed.destroy_process_group()


def test_a_sharded_optimizer_must_hold_all_that_it_will_train(tmp_path, zero):
    block = loaded()
    with pytest.raises(uf.EngineError, match=r"lower\.weight.*ZeroRedundancyOptimizer"):
        train("lightning", tmp_path, block, hosts.schedule(), optimizer=zero)
    torch.testing.assert_close(block.native.state_dict(), hosts.Net().state_dict())
    release = each_step("lightning", lambda: block.unfreeze("upper"))
    with pytest.raises(uf.EngineError, match=r"upper\.weight"):
        train("lightning", tmp_path, block, optimizer=zero, more=[release])
    block = loaded()
    whole = zero(block.native.parameters())
    values = train("lightning", tmp_path, block, hosts.schedule(), optimizer=lambda _: whole)
    torch.testing.assert_close(values, hosts.by_hand(), atol=2e-5, rtol=0)


class Narrow(nn.Module):
    """Every gradient is 1, and bfloat16 has no number between 1 - 1/256 and 1."""

    def __init__(self):
        super().__init__()
        self.head = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        self.late = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))

    def forward(self, x, labels):
        return {"loss": self.head.float().sum() + self.late.float().sum()}


@both
@pytest.mark.parametrize("ours", [False, True])
def test_small_updates_of_bfloat16_values_add_up_also_across_a_resume(host, ours, tmp_path):
    def adam(tensors):
        if ours:
            return uf.optim.Adam(0.0014).build(block)
        return torch.optim.Adam(tensors, 0.0014, fused=True)

    schedule = uf.Schedule({1: uf.Policy().unfreeze("late", rows=[0])})
    for options in ({}, {"stop": 2}, {"resume": True}):
        block = loaded(Narrow())
        values = train(host, tmp_path, block, schedule, optimizer=adam, **options)
        if "stop" not in options:
            assert values["head"].equal(torch.full([3], 1 - 20 * 0.0014).bfloat16())
            assert values["late"].equal(torch.tensor([1 - 16 * 0.0014, 1, 1]).bfloat16())
    with pytest.raises(uf.EngineError, match=r"bfloat16.*LBFGS"):
        train(host, tmp_path, loaded(Narrow()), optimizer=torch.optim.LBFGS)


def test_a_value_that_none_of_several_optimizers_holds_is_refused(tmp_path):
    class Two(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = hosts.Net(), False

        def training_step(self, batch):
            raise AssertionError

        def configure_optimizers(self):
            return [torch.optim.SGD([tensor]) for tensor in self.model.head.parameters()]

    callback = callback_of("lightning", loaded((module := Two()).model), hosts.schedule())
    trainer = lightning.Trainer(callbacks=[callback], accelerator="cpu", barebones=True)
    with pytest.raises(uf.EngineError, match=r"lower\.weight.*SGD and SGD"):
        trainer.fit(module, [0])


def test_sharding_is_refused_at_the_start(tmp_path):
    strategy = types.SimpleNamespace(strategy=lightning.pytorch.strategies.FSDPStrategy())
    with pytest.raises(uf.EngineError, match="FSDP or DeepSpeed"):
        callback_of("lightning", loaded()).setup(strategy, None, "fit")
    block, arguments = loaded(), transformers.TrainingArguments(tmp_path, use_cpu=True)
    callbacks = [callback_of("transformers", block)]
    trainer = transformers.Trainer(block.native, arguments, callbacks=callbacks)
    trainer.is_deepspeed_enabled = True
    with pytest.raises(uf.EngineError, match="FSDP or DeepSpeed"):
        trainer.train()


def test_a_schedule_is_refused_in_spawned_processes():
    trainer = lightning.Trainer(strategy="ddp_spawn", accelerator="cpu", barebones=True)
    callback_of("lightning", loaded()).setup(trainer, None, "fit")
    with pytest.raises(uf.EngineError, match='strategy="ddp"'):
        callback_of("lightning", loaded(), hosts.schedule()).setup(trainer, None, "fit")


@both
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_leaves_no_patch_and_no_cache(host, error, tmp_path, monkeypatch):
    def patched():
        return nn.Module._call_impl, nn.parallel.DistributedDataParallel.forward

    def fail():
        assert patched() != plain
        caches.extend(map(weakref.ref, set(alive()) - earlier))
        raise error

    def alive():
        return [each for each in gc.get_objects() if type(each) is uf.Cache]

    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would ignore Ctrl-C for good
    plain, earlier, caches = patched(), set(alive()), []
    callback = callback_of(host, block := loaded())
    with pytest.raises((error, SystemExit)):
        getattr(hosts, host)(tmp_path, block.native, callback, more=[each_step(host, fail)])
    gc.collect()
    assert patched() == plain and caches and not any(cache() for cache in caches)


def test_saving_only_the_best_is_no_fault(tmp_path):
    options = {"save_strategy": "best", "eval_strategy": "epoch", **BEST}
    callback = callback_of("transformers", block := loaded(), hosts.schedule())
    hosts.transformers(tmp_path, block.native, callback, **options)
    assert vars(callback.report) == {"moved": [], "stuck": [], "overridden": []}


def test_a_write_by_a_later_callback_fails_the_audit_under_transformers(tmp_path):
    class Late(transformers.TrainerCallback):
        def on_train_end(self, *args, model, **given):
            model.upper.bias.data += 1

    with pytest.raises(uf.FreezeViolation, match=r"upper\.bias"):
        train("transformers", tmp_path, loaded(), more=[Late()])


@both
def test_a_release_that_peft_undoes_is_named_before_any_step(host, tmp_path):
    peft = pytest.importorskip("peft")
    block = loaded().unfreeze("upper")
    callback = callback_of(host, block)
    model = peft.get_peft_model(block.native, peft.LoraConfig(target_modules=["lower"]))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(uf.FreezeViolation, match=r"other code: upper\.weight, upper\.bias\."):
        getattr(hosts, host)(tmp_path, model, callback)
    torch.testing.assert_close(model.state_dict(), before)


def with_peft(folder, model=None, **options):
    peft = pytest.importorskip("peft")
    model = model or peft.get_peft_model(hosts.Net(), peft.LoraConfig(target_modules=["head"]))
    schedule = uf.Schedule.unfreezing(["*.upper", "*.lower"], every=2)
    options |= {"remove_unused_columns": False, "label_names": ["labels"]}
    train("transformers", folder, uf.wrap(model), schedule, **options)
    return model


def reopened(folder):
    return pytest.importorskip("peft").PeftModel.from_pretrained(hosts.Net(), folder).state_dict()


def test_pefts_saves_hold_the_base_values_that_have_changed(tmp_path):
    model = with_peft(tmp_path)
    for safe in (True, False):
        model.save_pretrained(tmp_path / str(safe), safe_serialization=safe)
        torch.testing.assert_close(reopened(tmp_path / str(safe)), model.state_dict())


def test_base_values_that_came_with_a_peft_adapter_stay_in_its_next_save(tmp_path):
    with_peft(tmp_path).save_pretrained(tmp_path / "first")
    peft = pytest.importorskip("peft")
    model = peft.PeftModel.from_pretrained(hosts.Net(), tmp_path / "first", is_trainable=True)
    train("transformers", tmp_path, uf.wrap(model), remove_unused_columns=False)
    model.save_pretrained(tmp_path / "second")
    torch.testing.assert_close(reopened(tmp_path / "second"), model.state_dict())


def test_a_peft_model_resumes_only_from_a_checkpoint_with_all_that_has_trained(tmp_path):
    model = with_peft(tmp_path, save_strategy="epoch")
    whole = copy.deepcopy(model.state_dict())
    with pytest.raises(uf.CheckpointError, match=r"lower\.bias.*since this checkpoint"):
        with_peft(tmp_path, model, resume=str(tmp_path / "checkpoint-4"))
    with_peft(tmp_path, model, resume=str(tmp_path / "checkpoint-12"))
    torch.testing.assert_close(model.state_dict(), whole)


@pytest.mark.parametrize("resumed", [False, True])
def test_pefts_best_model_is_loaded_whole(tmp_path, resumed):
    options = {"save_strategy": "epoch", "eval_strategy": "epoch", **BEST}
    if resumed:
        with_peft(tmp_path, **options)
        options["resume"] = str(tmp_path / "checkpoint-16")
    values = with_peft(tmp_path, **options).state_dict()
    torch.testing.assert_close(values, reopened(tmp_path / "checkpoint-4"))
    assert values["base_model.model.lower.weight"].equal(hosts.Net().lower.weight)


def test_base_values_resume_from_the_optimizers_state_where_release_0_2_kept_them(tmp_path):
    whole = with_peft(tmp_path, save_strategy="epoch").state_dict()
    folder = tmp_path / "checkpoint-12"
    values = safetensors.load((folder / "adapter_model.safetensors").read_bytes())
    adapter = {key: values.pop(key) for key in list(values) if "lora_" in key}
    safetensors.save_file(adapter, folder / "adapter_model.safetensors")
    optimizer = torch.load(folder / "optimizer.pt")
    optimizer["param_groups"][0]["unifreeze_values"] = values
    torch.save(optimizer, folder / "optimizer.pt")
    torch.testing.assert_close(with_peft(tmp_path, resume=str(folder)).state_dict(), whole)


def test_a_release_beside_an_adapter_that_transformers_saves_alone_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=10, num_hidden_layers=1, **sizes)
    model = transformers.LlamaModel(config)
    model.add_adapter(peft.LoraConfig())
    schedule = uf.Schedule.unfreezing(["norm"], start=3)
    with pytest.raises(uf.CheckpointError, match=r"norm\.weight.*get_peft_model"):
        train("transformers", tmp_path, uf.wrap(model), schedule, remove_unused_columns=False)


def averaging(name):
    callbacks = lightning.pytorch.callbacks
    if name == "swa":
        return callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)
    return callbacks.EMAWeightAveraging(decay=0.7)


@pytest.mark.parametrize("name", ["swa", "ema"])
def test_an_average_of_weights_holds_what_is_frozen(name, tmp_path):
    def made():
        model = hosts.Net()
        model.lower = nn.Sequential(model.lower, nn.BatchNorm1d(8))
        model.upper = nn.Sequential(model.upper, nn.BatchNorm1d(8))
        model(hosts.X, hosts.Y)  # for statistics that are not the initial ones
        return model

    block, before = loaded(made()).unfreeze("upper").unfreeze("lower", rows=[1]), made()
    schedule = uf.Schedule({3: uf.Policy().freeze("upper.0")})
    values = train("lightning", tmp_path, block, schedule, more=[averaging(name)])
    for path, old in before.state_dict().items():
        if path.startswith("stem"):
            assert values[path].equal(old), path
        elif path.startswith("lower") and old.ndim:
            assert values[path][2:].equal(old[2:]) and not values[path][1].equal(old[1]), path
    assert not values["upper.1.running_mean"].equal(before.upper[1].running_mean)


def test_without_the_callback_swa_raises_before_frozen_statistics_move(tmp_path):
    model = hosts.Net()
    model(hosts.X, hosts.Y)
    before = copy.deepcopy(model.stem.state_dict())
    with pytest.raises(uf.PolicyError, match="frozen statistics"):
        hosts.lightning(tmp_path, loaded(model).native, averaging("swa"))
    torch.testing.assert_close(model.stem.state_dict(), before, atol=0, rtol=0)
