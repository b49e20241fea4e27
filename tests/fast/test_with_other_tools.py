"""`uf.fast` beside other tools: stock models, other trainers, autocast, threads and compilers."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import checkpoint as checkpointing
from torch.utils.flop_counter import FlopCounterMode

import unifreeze as uf
from support.fast import FLAGS, SIZE, Net, assert_same, compared, examples, own_loop, train

transformers = pytest.importorskip("transformers")
SMALL = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "num_labels": 3}
TEXT = SMALL | {"vocab_size": 30, "intermediate_size": 24, "pad_token_id": 0}
QUIET = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
STOCK = {
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2], "num_labels": 3},
    "ViT": SMALL | {"image_size": 16, "patch_size": 8, "intermediate_size": 24},
    "Dinov2": SMALL | {"image_size": 32, "patch_size": 8},
    "Swin": {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_labels": 3}
    | {"num_heads": [2, 2], "window_size": 4, "drop_path_rate": 0.0},
    "Bert": TEXT | QUIET,
    "Roberta": TEXT | QUIET,
    "Llama": TEXT | {"num_key_value_heads": 1},
}
IMAGES = examples(3, 16, 16)
TEXTS = torch.arange(1, 8).repeat(SIZE, 1) + torch.arange(SIZE)[:, None], IMAGES[1]
TEXTS[0][:, -1] = TEXTS[0][::2, -2] = 0


class Stock(nn.Module):
    def __init__(self, family, trains=(), **settings):
        super().__init__()
        torch.manual_seed(0)
        self.data = TEXTS if "vocab_size" in STOCK[family] else IMAGES
        task = "Sequence" if self.data is TEXTS else "Image"
        config = getattr(transformers, f"{family}Config")(**STOCK[family] | settings)
        self.model = getattr(transformers, f"{family}For{task}Classification")(config)
        block = uf.wrap(
            self.model, was_loaded=True, new="score" if family == "Llama" else "classifier"
        )
        if trains:
            block.unfreeze(trains)

    def forward(self, x):
        return self.model(x, **{"attention_mask": x > 0} if self.data is TEXTS else {}).logits


@pytest.mark.parametrize("family", STOCK)
def test_a_stock_classifier_is_cached_up_to_its_head(family):
    cache, plan = compared(partial(Stock, family), Stock(family).data)
    assert (cache.hits, cache.misses) == (2 * SIZE, SIZE)
    assert plan.count(" ends ") == 1 and cache.nbytes <= SIZE * 4 * 16 * 7
    assert ("norms are folded" in plan) == (family == "ResNet")


@pytest.mark.parametrize(
    ("family", "trains"),
    [("ResNet", "*.shortcut"), ("Bert", "bert.encoder.layer.1"), ("Llama", "model.layers.1")],
)
def test_the_edge_may_lie_inside_a_stock_model(family, trains):
    cache, _ = compared(partial(Stock, family, trains), Stock(family).data, way="fit")
    assert (cache.hits, cache.misses) == (2 * SIZE, SIZE)


def test_a_model_that_once_gave_hidden_states_shares_entries_with_another_head():
    first, second, cache = Stock("Bert"), Stock("Bert", num_labels=5), uf.Cache()
    second.model.bert.load_state_dict(first.model.bert.state_dict())
    second.model(TEXTS[0], output_hidden_states=True)
    with uf.fast(uf.wrap(first), cache=cache):
        first(TEXTS[0])
    with uf.fast(uf.wrap(second), cache=cache):
        second(TEXTS[0])  # in which its first hits are checked
        with FlopCounterMode(display=False) as counter:
            second(TEXTS[0])
    assert (cache.hits, counter.get_total_flops()) == (2 * SIZE, 2 * SIZE * 16 * 5)


def test_past_keys_are_computed_only_if_they_are_read_and_never_from_other_values():
    model, ids = Stock("Llama").model, TEXTS[0].clone()
    expected = model(ids).past_key_values.layers[1].keys
    with uf.fast(uf.wrap(model), cache=(cache := uf.Cache())):
        _, first, second = model(ids), model(ids), model(ids)
    ids.zero_()
    torch.testing.assert_close(second.past_key_values.layers[1].keys, expected)
    assert cache.nbytes == SIZE * 7 * 16 * 4
    model.model.embed_tokens.weight.data += 1
    with pytest.raises(uf.UnifreezeError, match=r"embed_tokens\.weight"):
        first.past_key_values.layers[1].keys.sum()


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")  # of a pure function with a cache
@pytest.mark.parametrize("family", ["ResNet", "ViT", "Bert", "Llama"])
def test_a_loaded_model_can_be_compiled(family, tmp_path):
    torch.compiler.reset()
    stock = Stock(family).eval()
    stock.model.save_pretrained(tmp_path)
    compiled = torch.compile(uf.load(tmp_path, engine="torch").native.eval(), backend="eager")
    x, mask = stock.data[0], {"attention_mask": TEXTS[0] > 0} if stock.data is TEXTS else {}
    torch.testing.assert_close(uf.backend.logits_of(compiled(x, **mask)), stock(x))


def test_a_profiler_may_record_the_shapes_of_a_masked_encoder():
    own_loop(expected := Stock("Bert", "bert.encoder.layer.1"), TEXTS)
    with torch.profiler.profile(record_shapes=True, acc_events=True):
        train(model := Stock("Bert", "bert.encoder.layer.1"), TEXTS, "fast", "auto")
    assert_same(model, expected)


def test_generation_gives_the_same_tokens():
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**STOCK["Llama"])).eval()
    generate = partial(model.generate, TEXTS[0][:2, :4], max_new_tokens=4, do_sample=False)
    expected = generate()
    with uf.fast(uf.wrap(model).freeze("model")) as run:
        assert torch.equal(generate(), expected)
    assert "generating" in run.plan


NOISY = {"Bert": dict.fromkeys(QUIET, 0.5), "Swin": {"drop_path_rate": 0.5}}
NOISY["Dinov2"] = NOISY["Swin"]


@pytest.mark.parametrize("way", ["fast", "fit"])
@pytest.mark.parametrize("family", NOISY)
def test_inference_covers_dropout_and_stochastic_depth(family, way):
    own_loop(expected := Stock(family), expected.data)
    model, cache = Stock(family, **NOISY[family]), uf.Cache()
    train(model, model.data, way, cache, frozen_dropout=False)
    assert_same(model, expected)
    assert cache.hits == 2 * SIZE
    assert [m.training for m in model.modules()] == [m.training for m in Stock(family).modules()]


@FLAGS
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_inference_keeps_dropout_after_a_trainable_value_also_when_recomputed(reentrant):
    def make(rate):
        def segment(net, x):
            return net.drop(net.c(net.b(net.early(F.dropout(net.a(x), rate)))))

        def code(net, x):
            if reentrant is None:
                return segment(net, x)
            x = x.clone().requires_grad_()
            return checkpointing.checkpoint(partial(segment, net), x, use_reentrant=reentrant)

        net = Net(code)
        net.early, net.drop = nn.Dropout(rate), nn.Dropout(0.5)
        return net

    own_loop(expected := make(0.0), examples())
    plan = train(model := make(0.5), examples(), "fast", "inference")
    assert "as at inference" in plan
    assert_same(model, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inference_recomputes_a_segment_with_adapters_as_it_first_ran(reentrant):
    peft = pytest.importorskip("peft")

    def gradients(checkpointed):
        model = Stock("Bert", **NOISY["Bert"]).model.train()
        options = {"lora_dropout": 0.5, "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, **options))
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.disable_input_require_grads()
        with uf.fast(uf.wrap(model), frozen_dropout=False):
            model(input_ids=TEXTS[0], labels=TEXTS[1]).loss.backward()
        return [value.grad for value in model.parameters() if value.requires_grad]

    torch.testing.assert_close(gradients(True), gradients(False), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("form", ["reentrant", "plain", "selective"])
def test_checkpointed_segments_train_alike(form):
    options = {"use_reentrant": form == "reentrant"}
    if form == "selective":
        saved = [torch.ops.aten.addmm.default]
        options["context_fn"] = partial(checkpointing.create_selective_checkpoint_contexts, saved)

    def code(net, x):
        h = checkpointing.checkpoint(net.a, net.c(x), **options)
        return checkpointing.checkpoint(lambda h: net.b(net.c(h)[:, :6]).sin(), h, **options)

    def make():
        uf.wrap(net := Net(code)).freeze("a")
        return net

    assert compared(make)[0].hits == 2 * SIZE


def test_autocast_has_entries_of_its_own():
    def make():
        return Net(lambda net, x: net.c(net.a(x).tanh()))

    half, cache = partial(torch.autocast, "cpu", torch.bfloat16), uf.Cache()
    for context in (half, torch.enable_grad):
        own_loop(expected := make(), examples(), context)
        with uf.fast(uf.wrap(model := make()), cache=cache):
            own_loop(model, examples(), context)
        assert_same(model, expected)
    assert (cache.hits, cache.misses) == (4 * SIZE, 2 * SIZE)


def test_threads_share_the_cache_and_another_model_is_left_alone():
    model, other = (Net(lambda net, x: net.c(net.a(x))) for _ in range(2))
    (x, _), cache, stderr = examples(), uf.Cache(), sys.stderr
    batches = [x[at : at + 4] for at in range(6)] * 8
    expected = list(map(model, batches))
    with uf.fast(uf.wrap(model), cache=cache), ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(model, batches)), expected)
        misses = cache.misses
        uf.wrap(other).freeze("b"), other(x), model(batches[0])
        assert sys.stderr is stderr
        torch.testing.assert_close(
            pickle.loads(pickle.dumps(model.a))(x), copy.deepcopy(model).a(x)
        )
    assert cache.misses == misses and cache.hits + misses == 4 * 49


def test_a_policy_may_change_within_the_run():
    def between(net):
        uf.wrap(net).unfreeze("c")

    cache, plan = compared(lambda: Net(lambda net, x: net.c(net.a(x))), between=between)
    assert cache.hits == SIZE and 'where "c.weight" trains' in plan


@pytest.mark.parametrize("part", ["outside", "model", "layer", "function", "whole function"])
def test_compiled_code_gives_the_plain_values(part):
    torch.compiler.reset()
    compiled = partial(torch.compile, backend="eager", fullgraph=part == "whole function")
    tanh = compiled(lambda h: h.tanh()) if "function" in part else torch.tanh
    own_loop(expected := Net(lambda net, x: net.c(net.a(x).tanh())), examples())
    model = Net(lambda net, x: net.c(tanh(net.a(x))))
    call = compiled(model) if part in ("outside", "model") else model
    if part == "layer":
        model.c.compile(backend="eager")
    with uf.fast(uf.wrap(call if part == "model" else model)) as run:
        own_loop(model, examples(), call=call)
    assert_same(model, expected)
    assert "compile" in run.plan or "function" in part


@pytest.mark.filterwarnings("ignore")  # of its loaders' workers, and of layers in inference mode
def test_lightning_hits_though_it_never_calls_the_whole_model(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(None)

        def training_step(self, batch):
            return F.cross_entropy(self.net.head(self.net.a(batch[0])), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(task):
        data = torch.utils.data.TensorDataset(*examples())
        loader = torch.utils.data.DataLoader(data, 4, shuffle=True)
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = lightning.Trainer(
            max_epochs=2, num_sanity_val_steps=0, accelerator="cpu", **quiet
        )
        trainer.fit(task, loader, loader)

    fit(expected := Task())
    with uf.fast(uf.wrap(task := Task()), cache=(cache := uf.Cache())):
        fit(task)
    assert_same(task, expected)
    assert (cache.hits, cache.misses) == (3 * SIZE, SIZE)


def test_the_trainer_of_transformers_hits(tmp_path):
    def fit(model):
        rows = [{"input_ids": x, "labels": y} for x, y in zip(*TEXTS, strict=True)]
        options = {"per_device_train_batch_size": 4, "save_strategy": "no", "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.01, **options)
        transformers.Trainer(model, arguments, train_dataset=rows).train()

    fit(expected := Stock("Bert").model)
    with uf.fast(uf.wrap(model := Stock("Bert").model), cache=(cache := uf.Cache())):
        fit(model)
    assert_same(model, expected)
    assert (cache.hits, cache.misses) == (2 * SIZE, SIZE)


def test_it_works_under_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    own_loop(expected := Net(lambda net, x: net.b(net.a(x))), examples())
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meet", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model := Net(expected.code))
        with uf.fast(uf.wrap(parallel), cache=(cache := uf.Cache())):
            own_loop(model, examples(), call=parallel)
    finally:
        torch.distributed.destroy_process_group()
    assert_same(model, expected)
    assert cache.hits == 2 * SIZE
