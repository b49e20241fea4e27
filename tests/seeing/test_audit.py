"""`uf.audit` on every engine, against faults that are planted."""

import logging

import numpy as np
import pytest

import unifreeze as uf
from support import conv_spec, images, mlp_spec, pretrained, vectors
from unifreeze import nn


def nudge(block, *paths, row=...):
    """Stands in for an optimizer, and for any other code that writes."""
    for path in paths:
        array = block[path].numpy()
        array[row] += 1
        block[path].assign(array)


@pytest.fixture
def net(uf_engine):
    return uf.build(mlp_spec(), engine=uf_engine).freeze("a", "b")


def train_head(net):
    nudge(net, "fc.weight", "fc.bias")


def test_a_write_to_a_frozen_value_is_a_violation(net):
    with pytest.raises(uf.FreezeViolation, match=r"frozen: b\.bias\."), uf.audit(net) as report:
        train_head(net)
        nudge(net, "b.bias", row=3)
    assert (report.moved, report.stuck) == (["b.bias"], [])


def test_one_flipped_bit_counts(net):
    net["a.bias"].assign(np.zeros(8, "float32"))
    with uf.audit(net, fail_on=()) as report:
        net["a.bias"].assign(-np.zeros(8, "float32"))
    assert report.moved == ["a.bias"]


def test_a_frozen_nan_has_not_moved(net):
    net["a.bias"].assign(np.full(8, np.nan, "float32"))
    with uf.audit(net) as report:
        train_head(net)
    assert report.moved == []


def test_stuck_values_fail_only_on_request(net):
    with uf.audit(net) as report:
        nudge(net, "fc.bias")
    assert report.stuck == ["fc.weight"]
    with pytest.raises(uf.FreezeViolation, match=r"fc\.weight"), uf.audit(net, fail_on="stuck"):
        nudge(net, "fc.bias", "a.bias")


def test_it_warns_when_nothing_changed_and_something_was_trainable(net):
    with pytest.warns(UserWarning, match="Nothing changed") as caught, uf.audit(net) as report:
        pass
    assert caught[0].filename == __file__
    assert report.stuck == ["fc.weight", "fc.bias"]
    with uf.audit(net.freeze()):
        pass


def test_the_exception_of_the_body_passes_through(net):
    with pytest.raises(KeyError, match="mine"), uf.audit(net) as report:
        nudge(net, "a.bias")
        raise KeyError("mine")
    assert report.moved == ["a.bias"]
    with pytest.raises(KeyError), uf.audit(net):  # and no warning that nothing changed
        raise KeyError


def test_a_value_that_trains_and_is_then_frozen_must_stay_from_then_on(net):
    with uf.audit(net, fail_on=()) as report:
        train_head(net)
        net.freeze("fc")
        nudge(net, "fc.bias")
    assert (report.moved, report.stuck) == (["fc.bias"], [])


def test_unfreezing_does_not_excuse_an_earlier_write(net):
    with uf.audit(net, fail_on=()) as report:
        nudge(net, "b.bias")
        net.unfreeze("b")
        nudge(net, "b.weight")
        train_head(net)
    assert (report.moved, report.stuck) == (["b.bias"], ["b.bias"])


def test_a_value_is_stuck_only_if_training_went_on_while_it_was_trainable(net):
    with uf.audit(net.unfreeze()) as report:
        net.freeze("a")
        train_head(net)
        net.freeze("b")
        train_head(net)
    assert report.stuck == ["b.weight", "b.bias"]


def test_it_follows_a_temporary_policy(net):
    swap = uf.Policy().freeze("fc").unfreeze("a")
    with uf.audit(net, fail_on=("moved", "stuck")), net.temporarily(swap):
        nudge(net, "a.weight", "a.bias")
    with uf.audit(net, fail_on=()) as report:
        with net.temporarily(swap):
            nudge(net, "a.weight", "fc.bias")
        train_head(net)
    assert (report.moved, report.stuck) == (["fc.bias"], ["a.bias"])


def test_a_replaced_layer_has_not_moved_and_its_successor_is_watched(net):
    with uf.audit(net, fail_on=()) as report:
        nudge(net, "a.bias")
        net.replace("a", nn.Linear(5, 8)).replace("b", nn.Linear(8, 8)).freeze("b.bias")
        nudge(net, "a.weight", "a.bias", "b.bias")
        train_head(net)
    assert (sorted(report.moved), report.stuck) == (["a.bias", "b.bias"], ["b.weight"])


@pytest.mark.parametrize(
    ("row", "moved", "stuck"), [(5, [], []), (1, ["embed.weight"], ["embed.weight"])]
)
def test_old_rows_of_a_grown_table_must_stay(uf_engine, row, moved, stuck):
    table = uf.build(nn.Sequential(embed=nn.Embedding(4, 3)), engine=uf_engine).freeze()
    with uf.audit(table, fail_on=()) as report:
        table["embed.weight"].grow(2)
        nudge(table, "embed.weight", row=row)
    assert (report.moved, report.stuck) == (moved, stuck)


def test_a_sub_block_is_audited_alone_with_its_own_paths(net):
    with uf.audit(net["b"], fail_on=()) as report:
        nudge(net, "a.bias", "b.bias")
    assert report.moved == ["bias"]


def test_it_follows_the_carve_out_and_a_schedule(uf_engine, tmp_path):
    net = pretrained(conv_spec(), uf_engine, tmp_path).freeze("stem")
    schedule = uf.Schedule({1: uf.Policy().freeze("middle")}, unit="step")
    trainer = uf.Trainer(net, loss="cross_entropy", schedule=schedule)
    with uf.audit(net, fail_on=("moved", "stuck")):
        trainer.fit(images(), batch_size=4)


def test_a_failed_first_step_leaves_the_audit_clean(uf_engine, tmp_path):
    net = pretrained(conv_spec(), uf_engine, tmp_path)
    trainer, (x, y) = uf.Trainer(net, loss="cross_entropy"), images()
    with uf.audit(net):
        with pytest.raises(uf.DataError):
            trainer.step(x, y + 7)
        trainer.step(x, y)


def test_steps_read_no_values(net, monkeypatch):
    trainer, reads = uf.Trainer(net, loss="cross_entropy"), []
    trainer.step(*vectors())
    value_class = type(net["a.bias"]._use.value)
    for name in ("read", "contents"):
        read = getattr(value_class, name)
        monkeypatch.setattr(
            value_class, name, lambda self, read=read: reads.append(1) or read(self)
        )
    with uf.audit(net):
        on_entry = len(reads)
        trainer.step(*vectors())
        assert len(reads) == on_entry > 0


def test_bad_arguments_fail_before_the_body_runs(net):
    with pytest.raises(uf.PolicyError, match="'move'"):
        uf.audit(net, fail_on=("move",))
    with pytest.raises(uf.PolicyError, match=r"uf\.wrap"):
        uf.audit(net.native)


def test_torch_flags_that_other_code_sets_are_followed():
    pytest.importorskip("torch")
    net = uf.build(mlp_spec(), engine="torch").freeze("a", "b")
    with uf.audit(net, fail_on="moved") as report:
        net.native.b.requires_grad_(True)
        nudge(net, "b.weight")
        train_head(net)
        net.native.fc.requires_grad_(False)
    assert report.stuck == ["b.bias"]


def test_torch_ties_are_listed_once_and_a_swapped_tensor_has_moved():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Embedding(4, 3), torch.nn.Linear(3, 4))
    model[1].weight = model[0].weight
    net = uf.wrap(model, was_loaded=True)
    with uf.audit(net, fail_on=()) as report:
        model[1].weight.data[0] += 1
        model[1].bias = torch.nn.Parameter(model[1].bias + 1, requires_grad=False)
    assert report.moved == ["0.weight", "1.bias"]


def test_torch_lazy_layers_are_watched_once_seen_and_reported_if_not(caplog):
    torch = pytest.importorskip("torch")
    for seen in (True, False):
        model = torch.nn.Sequential(torch.nn.LazyLinear(3), torch.nn.Linear(3, 2))
        net = uf.wrap(model).freeze("0")
        with caplog.at_level(logging.WARNING), uf.audit(net, fail_on=()) as report:
            model(torch.ones(1, 4))
            if seen:
                net.unfreeze("1")
            model[0].bias.data += 1
            model[1].bias.data += 1
        assert report.moved == (["0.bias"] if seen else [])
        assert ("could not check 0.weight, 0.bias" in caplog.text) != seen


def test_jax_trees_are_read_after_set_native():
    jnp = pytest.importorskip("jax.numpy")
    net = uf.wrap({"a": jnp.ones(2), "b": jnp.ones(2), "c": jnp.ones(2)}).freeze("a")
    with uf.audit(net, fail_on=()) as report:
        net.set_native({"a": jnp.ones(2), "b": jnp.zeros(2), "c": jnp.ones(2)})
    assert (report.moved, report.stuck) == ([], ["c"])
