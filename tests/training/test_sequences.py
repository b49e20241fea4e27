"""`uf.data.Sequences`: its batches, and that skipping their padding changes no result."""

import numpy as np
import pytest

import unifreeze as uf
from perf import sequences
from support import families
from unifreeze import nn, ops
from unifreeze.data._padded import read_examples

Sequences = uf.data.Sequences
OWN_WIDTHS = "computes each text at a width near its own length"
LENGTHS = [3, 24, 5, 16, 9, 2, 15, 7, 4, 11, 6, 8]


def texts_of(lengths=LENGTHS, by_token=False):
    rng = np.random.default_rng(0)
    ids = [rng.integers(2, 20, length).tolist() for length in lengths]
    labels = ids if by_token else rng.integers(0, 2, len(ids))
    return Sequences(input_ids=ids, labels=labels)


def padded_by_hand(texts, size, token):
    """The batches of the data's own order, each padded to one width or to its longest."""
    batches = []
    for start in range(0, len(texts), size):
        examples = [texts[row] for row in range(start, start + size)]
        wide = max(len(example["input_ids"]) for example in examples)
        batch = {}
        for name, fill in {"input_ids": token, "attention_mask": 0, "labels": -100}.items():
            rows = [example[name] for example in examples]
            if np.ndim(rows[0]):
                rows = [np.pad(row, (0, wide - len(row)), constant_values=fill) for row in rows]
            batch[name] = np.stack(rows)
        batches.append(batch)
    return batches


def batches_of(block, texts, loss="cross_entropy", size=2):
    return [each.batch for each in read_examples(block._place, texts, loss, size).batches(None)]


class PlainMean(nn.Module):
    def forward(self, input, attention_mask=None):
        return ops.mean(input, axis=1)


def bag(engine, pool=None):
    spec = nn.Sequential(
        embed=nn.Embedding(20, 16),
        mix=nn.Linear(16, 16),
        pool=pool or nn.Pool("mean"),
        fc=nn.Linear(16, 2),
    )
    return uf.build(spec, engine=engine, seed=0).freeze("embed", "mix")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}

    def folder(family, head):
        if (family, head) not in made:
            path = tmp_path_factory.mktemp(family)
            made[family, head] = path, families.stock(path, family, head)
        return made[family, head]

    return folder


def test_batches_get_the_models_own_padding_a_mask_and_ignored_labels(uf_engine):
    texts = Sequences(
        input_ids=[[5, 6, 7], [8]], token_type_ids=[[1, 1, 1], [1]], labels=[[0] * 3, [1]]
    )
    (batch,) = batches_of(uf.build(Tagger(), engine=uf_engine), texts)
    assert batch.named["input_ids"].tolist() == [[5, 6, 7], [8, 3, 3]]
    assert batch.named["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert batch.named["token_type_ids"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert batch.target.tolist() == [[0, 0, 0], [1, -100, -100]]


class Tagger(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(20, 2, 3)

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.embed(input_ids)


def test_padding_that_a_mask_marks_is_taken_off_either_end():
    ids = np.array([[5, 6, 0, 0], [0, 0, 7, 8], [4, 0, 9, 0]])
    texts = Sequences(input_ids=ids, attention_mask=ids > 0, labels=ids)
    assert [texts[row]["labels"].tolist() for row in range(3)] == [[5, 6], [7, 8], [4, 0, 9]]
    assert texts[2]["attention_mask"].tolist() == [True, False, True]
    assert texts[[2, 0]][1]["input_ids"].tolist() == [5, 6]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"labels": [0]}, "needs an input"),
        ({"input_ids": []}, "no example"),
        ({"input_ids": [1, 2]}, r"tokenizer\(\[text\]\)"),
        ({"input_ids": ["a text"]}, "Tokenize texts"),
        ({"input_ids": [[1], []]}, "Example 1 has no token"),
        ({"input_ids": [[1], [2]], "labels": [0]}, '"labels" has 1 examples'),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "one number for each token"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0, -1e9]]}, "added to the scores"),
        ({"input_ids": [[1, 0]], "attention_mask": [[0, 0]], "x": [[4, 5]]}, "has no token"),
        (
            {"input_ids": [[1, 0], [1]], "attention_mask": [[1, 0], [1]], "labels": [[4, 5], [4]]},
            "targets for the padding",
        ),
        ({"input_ids": [[1.0], [1.5]]}, "1.5, where whole numbers"),
    ],
)
def test_bad_columns_are_refused(columns, message):
    with pytest.raises(uf.DataError, match=message):
        Sequences(**columns)


@pytest.mark.parametrize(
    ("ids", "labels", "loss", "message"),
    [
        ([[1, 2], [20]], [0, 1], "cross_entropy", "index 20 is out of range"),
        ([[1, 2], [3, 4, 5]], [[0], [1, 1]], "cross_entropy", "2 tokens and 1 labels"),
        ([[1, 2], [3]], [[0.5, 0.5], [0.5]], "mse", "would count the labels of padding"),
    ],
)
def test_examples_that_do_not_fit_are_refused_before_a_step(uf_engine, ids, labels, loss, message):
    with pytest.raises(uf.DataError, match=message):
        uf.Trainer(bag(uf_engine), loss=loss).fit(Sequences(input_ids=ids, labels=labels))


@pytest.mark.parametrize(
    ("uf_engine", "family", "head"),
    [
        ("torch", "bert", "bare"),
        ("torch", "gpt2", "causal"),
        ("torch", "llama", "sequence"),
        ("jax", "roberta", "sequence"),
        ("mxnet", "distilbert", "token"),
    ],
    indirect=["uf_engine"],
)
def test_predict_gives_each_text_what_transformers_gives_it_alone(uf_engine, folders, family, head):
    folder, stock = folders(family, head)
    texts = texts_of([3, 20, 5, 9])
    found = uf.load(folder, engine=uf_engine).predict(texts)
    assert isinstance(found, np.ndarray if head == "sequence" else list)
    for row, ours in enumerate(found):
        theirs = families.run(stock, {"input_ids": texts[row]["input_ids"][None]})[0]
        np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=2e-5)


@pytest.mark.parametrize(
    ("family", "head", "trains"),
    [
        ("bert", "sequence", "classifier"),
        ("roberta", "sequence", "*.layer.1.attention.self.value"),  # the edge holds attention
        ("llama", "causal", "*.layers.1"),  # and here a mask that is added to scores
    ],
)
def test_a_fit_equals_one_on_batches_padded_by_hand(uf_engine, folders, family, head, trains):
    folder, stock = folders(family, head)
    texts = texts_of(by_token=head == "causal")

    def fit(data, engine, **options):
        block = uf.load(folder, engine=engine).unfreeze(trains)
        loss = "causal_lm" if head == "causal" else "cross_entropy"
        trainer = uf.Trainer(block, loss=loss, optimizer=uf.optim.SGD(0.1), **options)
        history = trainer.fit(data, epochs=3, batch_size=4, shuffle=False)
        return [epoch["loss"] for epoch in history], trainer.plan

    by_hand = padded_by_hand(texts, 4, stock.config.pad_token_id)
    expected, _ = fit(by_hand, "torch", cache="off", skip_padding=False)
    losses, plan = fit(texts, uf_engine)
    np.testing.assert_allclose(losses, expected, rtol=2e-5)
    assert OWN_WIDTHS in plan or uf_engine == "torch"


@pytest.mark.parametrize(
    ("family", "head"), [("distilbert", "token"), ("gpt2", "causal"), ("llama", "sequence")]
)
def test_token_types_mean_what_they_mean_in_transformers(uf_engine, folders, family, head):
    folder, stock = folders(family, head)
    x = families.inputs(family)
    x["token_type_ids"] = x["attention_mask"] * (np.arange(7) > 2)
    lists = {name: array.tolist() for name, array in x.items()}
    ours = uf.load(folder, engine=uf_engine).predict(**lists)
    families.assert_same(ours, families.run(stock, x), x)


def test_a_model_that_reads_padding_runs_at_the_batchs_width(uf_engine):
    texts = texts_of()
    block = bag(uf_engine, PlainMean())
    batches = batches_of(block, texts, size=4)
    assert [batch.named["input_ids"].shape[1] for batch in batches] == [24, 15, 11]
    expected = np.concatenate([block.predict(**batch.named) for batch in batches])
    np.testing.assert_allclose(block.predict(texts, batch_size=4), expected, atol=1e-6)
    trainer, plain = uf.Trainer(block), uf.Trainer(bag(uf_engine, PlainMean()), cache="off")
    histories = [each.fit(texts, epochs=3, batch_size=4) for each in (trainer, plain)]
    np.testing.assert_allclose(*([epoch["loss"] for epoch in h] for h in histories), rtol=1e-5)
    assert '"pool" is not known to ignore it' in trainer.plan or uf_engine == "torch"


def test_a_batchs_width_follows_from_it_alone_unless_padding_is_ignored_and_skipped():
    def widths(block, **options):
        data = uf.Trainer(block, **options)._read(texts_of(), 4, 1, scored=True)
        return [each.batch.named["input_ids"].shape[1] for each in data.batches(None)]

    block = bag("torch")
    assert widths(block) == [24, 16, 16]
    assert widths(block, skip_padding=False) == widths(bag("torch", PlainMean())) == [24, 15, 11]
    with uf.fast(block, skip_padding=False):
        assert widths(block) == [24, 15, 11]


PADDED = {"input_ids": [[1, 2, 0], [4, 0, 0]], "attention_mask": [[1, 1, 0], [1, 0, 0]]}


class Features(nn.Module):
    def __init__(self):
        self.scale = nn.Weight((1,), init=1.0)

    def forward(self, input_ids, attention_mask, features):
        return ops.sum(features, axis=1, keepdims=True) * self.scale


def test_a_vector_as_long_as_the_padded_texts_stays_whole():
    texts = Sequences(**PADDED, features=np.float32([[1, 2, 3], [4, 5, 6]]))
    assert uf.build(Features(), engine="torch").predict(texts).tolist() == [[6], [15]]


@pytest.mark.parametrize("labels", [[[0, 1, 0], [1, 0, 0]], [[0, 1, 1], [1, 0, 1]]])
def test_so_do_several_labels_of_each_text(labels):
    block = uf.build(nn.Sequential(nn.Embedding(5, 3), nn.Pool()), engine="torch")
    logits = block.predict(**{name: np.array(rows) for name, rows in PADDED.items()})
    expected = np.mean(np.logaddexp(0, logits) - logits * labels)
    trainer = uf.Trainer(block, loss="binary_cross_entropy")
    assert trainer.evaluate(Sequences(**PADDED, labels=labels))["loss"] == pytest.approx(expected)


class Bigram(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(9, 9)

    def forward(self, input_ids, attention_mask):
        return self.embed(input_ids)


def test_texts_of_one_token_leave_causal_lm_nothing_to_predict(uf_engine):
    trainer = uf.Trainer(uf.build(Bigram(), engine=uf_engine), loss="causal_lm")
    assert trainer.fit(Sequences(input_ids=[[1], [2]], labels=[[1], [2]]))[0]["loss"] == 0


def test_ids_that_are_floats_must_be_whole(uf_engine):
    ids, y = np.array([[1.0], [1.5], [2.0]]), np.zeros(3, int)
    for data in ((ids, y), Sequences(tokens=ids, labels=y)):
        with pytest.raises(uf.DataError, match=r"whole numbers as ids, not 1\.5"):
            uf.Trainer(bag(uf_engine)).fit(data)
    assert Sequences(input_ids=ids[::2])[1]["input_ids"].dtype == np.int64


IDS = [[5, 6, 7], [8]]


@pytest.mark.parametrize(
    ("spec", "columns", "loss", "message"),
    [
        (nn.Sequential(nn.Embedding(9, 9)), {"labels": IDS}, "causal_lm", "always passes one"),
        (Bigram(), {"label": IDS}, "causal_lm", '"label", .* Name the targets "labels"'),
        (Bigram(), {"labels": [0, 1]}, "causal_lm", "a label for each token"),
        (Bigram(), {"labels": [[0], [1]]}, "causal_lm", "a label for each token"),
        (Bigram(), {**PADDED, "labels": [[3] * 3] * 2}, "cross_entropy", "Set them to -100"),
    ],
)
def test_an_error_names_the_fix(spec, columns, loss, message):
    texts = Sequences(**{"input_ids": IDS, **columns})
    with pytest.raises(uf.DataError, match=message):
        uf.Trainer(uf.build(spec, engine="torch"), loss=loss).fit(texts)


def test_torchs_subset_is_a_part():
    from torch.utils.data import Subset

    texts, trainer = texts_of(), uf.Trainer(bag("torch"))
    nested = Subset(Subset(texts, [4, 1, 2]), range(2))
    assert trainer.evaluate(nested) == trainer.evaluate(texts[[4, 1]])


@pytest.mark.parametrize("uf_engine", ["mxnet"], indirect=True)
def test_a_hook_keeps_the_frozen_prefix_at_the_batchs_width(uf_engine):
    block = bag(uf_engine)
    block["mix"].native.register_forward_hook(lambda *_: None)
    trainer = uf.Trainer(block)
    trainer.fit(texts_of([3, 9]))
    assert '"mix" has a hook' in trainer.plan


@pytest.mark.parametrize("uf_engine", ["torch"], indirect=True)
def test_a_hook_sees_whole_batches_in_their_order(uf_engine):
    block, shapes = bag(uf_engine), []
    block["mix"].native.register_forward_hook(lambda _, __, y: shapes.append(tuple(y.shape[:2])))
    block.predict(texts_of(), batch_size=4)
    assert shapes == [(4, 24), (4, 15), (4, 11)]


@pytest.mark.parametrize("uf_engine", ["jax", "mxnet"], indirect=True)
def test_a_text_hits_at_every_width_unless_skipping_is_off(uf_engine):
    texts, counts = texts_of(), {}
    for skips in (None, False):
        cache = uf.Cache()
        trainer = uf.Trainer(bag(uf_engine), cache=cache, skip_padding=skips)
        trainer.fit(texts, batch_size=4, shuffle=False)
        before = cache.misses
        trainer.fit(texts, epochs=3, batch_size=4)
        counts[skips] = cache.misses - before
        assert (OWN_WIDTHS in trainer.plan) == (skips is None)
    assert counts[None] == 0 < counts[False]


@pytest.mark.parametrize("uf_engine", ["jax"], indirect=True)
def test_masked_outputs_are_computed_where_a_loss_of_the_users_may_read_them(uf_engine, folders):
    block = uf.load(folders("distilbert", "token")[0], engine=uf_engine).unfreeze("classifier")
    trainer = uf.Trainer(block, loss=lambda logits, y: ops.mean(logits**2))
    trainer.fit(texts_of([3, 9]))
    assert "the loss may read the output's masked positions" in trainer.plan


@pytest.mark.parametrize("uf_engine", ["jax"], indirect=True)
def test_evaluate_and_search_take_sequences_with_targets_beside_them(uf_engine):
    texts = texts_of()[4:]
    ids, y = zip(*((each["input_ids"], each["labels"]) for each in texts), strict=True)
    data = Sequences(input_ids=ids), np.array(y)
    policies = {"head": uf.Policy()}
    options = {"policies": policies, "lrs": [0.1], "epochs": 2, "batch_size": 4}
    found = uf.search(lambda: bag(uf_engine), data, validation=data, **options)
    trainer = uf.Trainer(bag(uf_engine), optimizer=uf.optim.AdamW(0.1))
    trainer.fit(texts, epochs=2, batch_size=4)
    expected = trainer.evaluate(padded_by_hand(texts, 8, token=0))
    assert trainer.evaluate(texts, batch_size=4) == pytest.approx(expected, rel=1e-5)
    assert found.best.history[-1]["val_loss"] == pytest.approx(expected["loss"], rel=1e-5)


@pytest.mark.parametrize("uf_engine", ["torch", "mxnet"], indirect=True)
def test_a_run_that_was_saved_within_an_epoch_goes_on_as_the_unbroken_one(uf_engine, tmp_path):
    def trainer(rate=lambda step: 0.1):
        return uf.Trainer(bag(uf_engine), optimizer=uf.optim.AdamW(rate))

    def interrupting(step):
        if step == 4:
            raise KeyboardInterrupt
        return 0.1

    texts = texts_of()
    expected = trainer().fit(texts, epochs=2, batch_size=4)
    first, second = trainer(interrupting), trainer()
    with pytest.raises(KeyboardInterrupt):
        first.fit(texts, epochs=2, batch_size=4)
    first.save(tmp_path)
    second.restore(tmp_path)
    assert second.fit(texts_of(), batch_size=4) == [pytest.approx(expected[1], rel=1e-6)]


@pytest.mark.parametrize("uf_engine", ["jax"], indirect=True)
def test_banking77s_lengths_cost_little_more_than_their_tokens(uf_engine):
    texts = sequences.texts(1000, vocabulary=20)
    texts = Sequences(input_ids=[each["input_ids"] for each in texts], labels=np.arange(1000) % 2)
    predicted = sequences.count_predict(bag(uf_engine), texts)
    fitted = sequences.count_fit(bag(uf_engine).unfreeze("mix"), texts, epochs=3)
    assert 1 < predicted.frozen <= 1.6 and 1 < fitted.frozen <= 1.6
    assert 1 < fitted.trainable <= 3.4
    assert 0 < predicted.compilations < fitted.compilations <= 16


@pytest.mark.parametrize("uf_engine", ["jax"], indirect=True)
def test_one_long_text_is_computed_once_and_alone(uf_engine):
    texts = texts_of([5] * 20 + [512] + [9] * 19)
    with sequences.watching() as predicting:
        bag(uf_engine).predict(texts)
    with sequences.watching() as fitting:
        uf.Trainer(bag(uf_engine)).fit(texts, epochs=3)
    for seen in (predicting, fitting):
        assert set(seen.frozen) == {(16, 16), (1, 512)} and seen.frozen.count((1, 512)) == 1
    assert fitting.compiled == 4  # the two widths, and the head for two sizes of batch
