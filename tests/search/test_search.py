"""`uf.search`, against single fits without a cache."""

import copy
import json
import math
import weakref
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn.metrics import log_loss

import unifreeze as uf
from support import families, mlp_spec, vectors
from support.methods import need_torch, run_self_checks
from unifreeze import nn
from unifreeze._cache._session import CacheSession

DATA, HELD_OUT = vectors(12), vectors(6, seed=1)
HEAD = {"head": uf.Policy().freeze().unfreeze("fc")}


def spec(blocks=3, dropout=0.0):
    block = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 8))
    layers = nn.Sequential(*[block] * blocks)
    return nn.Sequential(stem=nn.Linear(5, 8), layers=layers, fc=nn.Linear(8, 3))


@pytest.fixture
def maker(tmp_path):
    def make(engine="torch", model=None, new=True):
        need_torch() if engine == "torch" else None
        file = tmp_path / "base.safetensors"
        uf.build(model or spec(), engine=engine).save(file)
        load = partial(uf.load, file, engine=engine)
        return (lambda: load().replace("fc", nn.Linear(8, 3))) if new else load

    return make


def search(make_block, **options):
    usual = {"validation": HELD_OUT, "lrs": [0.05], "epochs": 2, "batch_size": 6}
    return uf.search(make_block, options.pop("data", DATA), **usual | options)


def alone(block, lr, data=DATA, held_out=HELD_OUT, epochs=2, **options):
    trainer = uf.Trainer(block, optimizer=uf.optim.AdamW(lr), cache="off", **options)
    return trainer.fit(data, validation=held_out, epochs=epochs, batch_size=6)


def assert_same(history, expected):
    assert history == [pytest.approx(epoch, abs=1e-5) for epoch in expected]


def trained(block):
    return {p.path.rpartition(".")[0] for p in block.parameters() if p.trainable}


def test_each_trial_scores_what_it_would_alone(uf_engine, maker, tmp_path):
    make_block, cache = maker(uf_engine), uf.Cache()
    result = search(make_block, lrs=[0.2, 0.01], cache=cache, seed=3)
    parts = {"new values": ["fc"], "last block": ["layers.2", "fc"]}
    parts["last 2 blocks"] = ["layers.1", "layers.2", "fc"]
    assert [(t.name, t.lr) for t in result.trials] == [(n, r) for n in parts for r in (0.2, 0.01)]
    for trial in result.trials[1::2] if uf_engine == "jax" else result.trials:
        expected = alone(make_block().unfreeze(*parts[trial.name]), trial.lr, seed=3)
        assert_same(trial.history, expected)
        assert trial.score == pytest.approx(min(e["val_loss"] for e in expected), abs=1e-5)
    assert [trial.trainable for trial in result.trials[::2]] == [27, 27 + 144, 27 + 288]
    assert result.best.score == min(trial.score for trial in result.trials)
    assert (cache.misses, cache.hits) == (3 * 18, 3 * 3 * 18)  # once for each depth
    memory = [trial["memory_bytes"] for trial in result.to_dict()["trials"][::2]]
    held = [4 * 507 + 12 * trial.trainable for trial in result.trials[::2]]
    kept = np.subtract(memory, held)
    assert 0 <= kept[0] < kept[1] < kept[2]
    for trial in result.trials[::2]:  # and on a block in any state
        trial.policy.save(tmp_path / "policy.toml")
        block = make_block().unfreeze().apply_policy(uf.Policy.load(tmp_path / "policy.toml"))
        assert trained(block) == trained(make_block().unfreeze(*parts[trial.name]))


@pytest.mark.parametrize("family", ["vit", "bert", "llama", "resnet"])
def test_on_torch_a_deeper_prefix_goes_on_from_a_shorter_one(family, tmp_path, monkeypatch):
    from unifreeze_torch._prefix._executor import Executor

    head = "image" if family in ("vit", "resnet") else "sequence"
    model = families.stock(tmp_path, family, head, num_hidden_layers=3, num_labels=3)
    new, data = "score" if family == "llama" else "classifier", families.inputs(family)
    data, computed, run = (data, np.arange(3)), [], Executor._run

    def counted(self, order, due, *rest):
        computed.extend({node.weight for node in due if node.weight})
        return run(self, order, due, *rest)

    def make_block():
        return uf.wrap(copy.deepcopy(model), was_loaded=True, new=new)

    run_self_checks()
    monkeypatch.setattr(
        CacheSession, "_check_is_due", lambda *_: False
    )  # which computes some hits again
    monkeypatch.setattr(Executor, "_run", counted)
    result = search(make_block, data=data, validation=None, monitor="loss", lrs=[1e-3])
    first_block = [path for path in computed if ".0." in path and "stages.1" not in path]
    # A padded text is found by what enters its first product, so a norm before that always runs.
    first_block = [path for path in first_block if "input_layernorm" not in path]
    assert first_block and len(first_block) == len(set(first_block))
    for trial in result.trials:
        assert_same(trial.history, alone(make_block().apply_policy(trial.policy), 1e-3, data, None))


def test_a_shorter_prefix_serves_some_of_a_batch_and_never_other_weights(maker):
    make_block, cache = maker(), uf.Cache()
    uf.Trainer(make_block().unfreeze("layers.2"), cache=cache).fit(DATA)
    uf.Trainer(make_block(), cache=cache).fit((DATA[0][:5], DATA[1][:5]))

    def changed():
        block = make_block()
        block.native.stem.weight.data.add_(1)
        return block

    for make in (make_block, changed):
        trainer = uf.Trainer(make(), optimizer=uf.optim.AdamW(0.05), cache=cache)
        history = trainer.fit(DATA, validation=HELD_OUT, epochs=2, batch_size=6)
        assert_same(history, alone(make(), 0.05))


def test_a_trial_that_diverges_is_a_row(uf_engine, maker, tmp_path):
    metrics = {
        "log": lambda out, y: log_loss(y, abs(out) / abs(out).sum(1)[:, None], labels=[0, 1, 2])
    }
    options = {"policies": HEAD, "epochs": 4, "metrics": metrics}
    result = search(maker(uf_engine), lrs=[1e30, 0.01], **options)
    wild, tame = result.trials
    assert math.isnan(wild.score) and len(wild.history) < 4
    assert result.best is tame and "val_log" in tame.history[0]
    assert str(result).splitlines()[1].split()[:3] == ["head", "1e+30", "diverged"]
    result.save(tmp_path / "result.json")
    saved = json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    assert saved == result.to_dict() and saved["version"] == 1
    assert [(t["score"], t["diverged"]) for t in saved["trials"]] == [
        (None, True),
        (tame.score, False),
    ]
    assert saved["best"] == saved["trials"][1]


def test_with_no_score_there_is_no_best_but_still_a_page(maker, tmp_path):
    result = search(maker(), data=(DATA[0] * np.nan, DATA[1]), policies=HEAD)
    with pytest.raises(uf.UnifreezeError, match="NaN or infinite values in the data"):
        _ = result.best
    result.save(tmp_path / "page.html")
    assert "diverged" in (tmp_path / "page.html").read_text() and result.to_dict()["best"] is None


def test_the_mode_decides_and_a_tie_goes_to_what_trains_least(maker):
    scores = iter([1, 5, 5, 2, 0, 4])  # the policy that trains most runs first
    policies = {"some": uf.Policy().unfreeze("stem"), "all": uf.Policy().unfreeze(), **HEAD}
    metrics = {"mine": lambda *_: next(scores)}
    result = search(maker(), policies=policies, metrics=metrics, monitor="val_mine", mode="max")
    assert [trial.score for trial in result.trials] == [5, 5, 4]
    assert result.best.name == "some" and str(result).splitlines()[1].startswith("* some")


def test_the_page_plots_each_trial_twice_and_names_stay_text(maker, tmp_path, capsys):
    name, tags, texts = "<b>[red]x\x1b[0m", [], []
    policies = {name: uf.Policy().unfreeze(lambda p: p.path == "stem.bias"), **HEAD}
    result = search(maker(), policies=policies, lrs=[0.1, 0.01], progress=True)
    shown = capsys.readouterr().err
    assert shown.count("val_loss") == 4 and "\x1b" not in shown + str(result)
    result.save(tmp_path / "page.html")
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "b" not in tags and "<b>[red]x\\x1b[0m" in texts
    for trial in result.trials:
        tips = [t for t in texts if f", lr {trial.lr:g}: " in t and t.startswith(trial.name[:4])]
        assert [tip.endswith(f"val_loss {trial.score:.4g}") for tip in tips] == [True, True]
    assert [trial["policy"] is None for trial in result.to_dict()["trials"][::2]] == [True, False]
    with pytest.raises(uf.UnifreezeError, match=r"\.json or \.html"):
        result.save(tmp_path / "page.png")


def names_and_layers(make_block):
    result = search(make_block, epochs=1)
    layers = {t.name: trained(make_block().apply_policy(t.policy)) for t in result.trials}
    return layers, " ".join(result.to_dict()["notes"])


def test_the_default_policies_fit_the_model(maker):
    last = {"layers.0.0", "layers.0.3", "fc"}
    layers, notes = names_and_layers(maker(model=spec(1), new=False))
    assert layers == {"last block": last} and "no new values" in notes and "one repeated" in notes
    layers, notes = names_and_layers(maker(model=mlp_spec()))
    assert layers == {"new values": {"fc"}} and "no repeated blocks" in notes
    load = maker(model=mlp_spec(), new=False)
    assert names_and_layers(lambda: load().unfreeze("b"))[0] == {"as given": {"b"}}
    with pytest.raises(uf.PolicyError, match="neither new values nor repeated blocks"):
        search(load)
    layers, notes = names_and_layers(lambda: uf.build(spec(1), engine="torch"))
    assert layers == {"new values": last | {"stem"}, "last block": last} and "was_loaded" in notes


def test_adapters_and_new_rows_train_in_every_default_policy(maker):
    load = maker(model=spec(2), new=False)

    def make_block():
        return uf.recipes.lora(load(), ["layers.0.0"], rank=2).unfreeze("stem.weight", rows=[1])

    for trial, released in zip(search(make_block).trials, [[], ["1"], ["0", "1"]], strict=True):
        parts = [*(f"layers.{n}" for n in released), "fc"]
        expected = make_block().unfreeze(*parts) if released else make_block()
        assert make_block().apply_policy(trial.policy).get_trainable() == expected.get_trainable()


def test_frozen_dropout_stays_on_unless_it_is_switched_off(maker):
    make_block = maker(model=spec(dropout=0.5))
    noisy, quiet = (search(make_block, policies=HEAD, cache=c) for c in ("auto", "inference"))
    assert_same(noisy.best.history, alone(make_block(), 0.05))
    assert_same(quiet.best.history, alone(make_block(), 0.05, frozen_dropout=False))
    assert "frozen_dropout=False" in str(noisy) and "frozen_dropout" not in str(quiet)


def test_new_values_start_alike_even_if_they_are_drawn_anew(maker):
    load, torch = maker(new=False), need_torch()
    policies = {"one": HEAD["head"], "two": HEAD["head"]}
    result = search(lambda: load().replace("fc", torch.nn.Linear(8, 3)), policies=policies)
    assert result.trials[0].history == result.trials[1].history
    lazy = search(lambda: load().replace("fc", torch.nn.LazyLinear(3)), policies=HEAD)
    assert "fc.weight, fc.bias, are drawn anew" in lazy.to_dict()["notes"][0]


def test_a_trial_is_released_before_the_next_is_made(uf_engine, maker):
    make, made, alive = maker(uf_engine), [], []

    def make_block():
        alive.append(sum(layer() is not None for layer in made))
        made.append(weakref.ref((block := make())["stem"].native))
        return block

    result = search(make_block, policies=HEAD, lrs=[0.1, 0.01], epochs=1)
    assert alive == [0, 0, 0] and not any(layer() for layer in made) and len(result.trials) == 2


def test_ctrl_c_ends_the_search_and_shows_what_had_finished(maker):
    scores = [0.25]

    def metric(*_):
        if not scores:
            raise KeyboardInterrupt
        return scores.pop()

    options = {"metrics": {"m": metric}, "monitor": "val_m", "mode": "max", "epochs": 1}
    with pytest.raises(KeyboardInterrupt) as caught:
        search(maker(), policies=HEAD, lrs=[0.1, 0.01], **options)
    (note,) = caught.value.__notes__
    assert "stopped at head, lr 0.01" in note and "Best: head, lr 0.1, with val_m 0.25" in note


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(uf.Trainer, "fit", lambda *_, **__: pytest.fail("it began to train"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": uf.optim.SGD(0.1)}, "takes no optimizer"),
        ({"patience": 2}, 'no option "patience"'),
        ({"precision": "half"}, "precision takes"),
        ({"epochs": 0}, "epochs must be"),
        *(({"lrs": lrs}, "lrs takes") for lrs in ([], [0.1, 0], [math.nan], "0.1", None)),
        ({"data": iter([DATA]), "epochs": 1}, "only once"),
        ({"validation": (batch for batch in [DATA])}, "only once"),
        ({"validation": None}, "Pass validation="),
        ({"monitor": "val_acc"}, "val_accuracy"),
        ({"metrics": {"f1": len}, "monitor": "val_f1"}, 'mode="min"'),
        *(({"policies": bad}, "by name") for bad in ({}, [uf.Policy()], {"a": "fc"})),
        ({"policies": HEAD | {"b": uf.Policy().unfreeze("fcc")}}, '"b" does not fit.*Nearest: fc'),
        ({"policies": HEAD | {"b": uf.Policy().freeze()}}, '"b" nothing in .* would train'),
    ],
)
def test_bad_arguments_are_refused_before_any_training(maker, no_training, options, message):
    with pytest.raises(uf.UnifreezeError, match=message):
        search(maker(), **options)


def test_a_block_that_is_not_fresh_is_refused_and_left_as_it_was(uf_engine, maker, no_training):
    block = maker(uf_engine)()
    flags, body = block.get_trainable(), block["layers"]
    shared = nn.Sequential(stem=nn.Linear(5, 8), layers=body, fc=nn.Linear(8, 3))
    for make_block in (lambda: block, lambda: uf.wrap(block.native), lambda: uf.build(shared)):
        with pytest.raises(uf.UnifreezeError, match=r"the same .* twice"):
            search(make_block)
    assert block.get_trainable() == flags
    for bad, message in ((block, "takes a function"), (lambda: block.native, "takes a Block")):
        with pytest.raises(uf.UnifreezeError, match=message):
            search(bad)


def test_loaded_values_that_a_trial_has_changed_are_noticed(maker):
    make = maker()
    weights = make().native.state_dict()

    def make_block():
        (block := make()).native.load_state_dict(weights, assign=True)
        return block

    with pytest.raises(uf.UnifreezeError, match=r'another "layers\.1\.0\.weight" than the first'):
        search(make_block)


def test_the_two_sides_of_the_benchmark_score_alike(tmp_path):
    model = families.stock(tmp_path, "vit", "image", num_hidden_layers=3, num_labels=3)
    from perf.searching import PlainRuns, Search

    data = families.inputs("vit")["pixel_values"], np.arange(3)
    ours, plain = (side(lambda: copy.deepcopy(model), data, data) for side in (Search, PlainRuns))
    for side in (ours, plain, plain, plain):
        side.sample(1)
    assert len(set(plain.losses)) == 9 and ours.losses == pytest.approx(plain.losses, abs=1e-5)
