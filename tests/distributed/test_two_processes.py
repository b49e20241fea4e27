"""Two real processes on loopback train like one process on the joined batch."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import forked
import unifreeze as uf
from support import assert_close, environments, scenarios

LAUNCHES = ["torch", "torch-ddp", "torch-fsdp", "jax", "mxnet"]


def launch(engine, folder):
    """Runs all of an engine's scenarios in two processes. On torch that covers each wrapper."""
    wrappers = ["ddp", "fsdp"] if engine == "torch" else []
    wrappers = [wrapper for wrapper in wrappers if wrapper != "fsdp" or has_fsdp()]
    first, second, *servers = environments(engine)
    script = scenarios.__file__, engine, folder, *wrappers
    forked.run(*script, folder=folder, environments=[first, second], servers=servers)
    return folder


def has_fsdp():
    return pytest.importorskip("torch").__version__ >= "2.7"


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folders = {}

    def results(name):
        engine, _, wrapper = name.partition("-")
        if engine not in uf.engines():
            pytest.skip(f"{engine} does not work here")
        if wrapper == "fsdp" and not has_fsdp():
            pytest.skip("torch's FSDP2 runs on a CPU from 2.7 on")
        if engine not in folders:
            folders[engine] = None
            folders[engine] = launch(engine, tmp_path_factory.mktemp(engine))
        assert folders[engine], "the launch failed in an earlier test"
        folder = folders[engine] / (wrapper or "plain")
        ranks = [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(2)]
        printed = [(folder / f"rank{rank}.log").read_text() for rank in range(2)]
        return SimpleNamespace(engine=engine, folder=folder, ranks=ranks, printed=printed)

    return results


@pytest.mark.parametrize("scenario", ["unfreezing", "fitting", "controls", "parts", "sequences"])
@pytest.mark.parametrize("name", LAUNCHES)
def test_the_ranks_stay_equal_and_equal_to_one_process(launched, name, scenario, tmp_path):
    run = launched(name)
    first, second = (dict(rank[scenario]) for rank in run.ranks)
    make = lambda: uf.build(scenarios.SPEC, engine=run.engine)  # noqa: E731
    alone = getattr(scenarios, scenario)(make, 0, 1, tmp_path)
    for results in (first, second, alone):
        cached, _ = results.pop("cached", None), results.pop("summary", None)
        assert cached in (None, name != "torch-fsdp" or results is alone)
    assert_close(second, first, 0)
    assert_close(first, alone, 1e-5)


@pytest.mark.parametrize("name", LAUNCHES)
def test_one_process_prints_and_its_checkpoint_resumes_on_one(launched, name):
    run = launched(name)
    assert sorted(text.count("epoch 5/5  loss") for text in run.printed) == [0, 1]
    resumed = scenarios.resume(run.engine, run.folder)
    assert_close(resumed, {path: run.ranks[0]["fitting"][path] for path in resumed}, 1e-5)


def test_the_first_ranks_values_win_and_statistics_stay_equal(launched, uf_engine):
    first, second = (rank["statistics"] for rank in launched(uf_engine).ranks)
    assert_close(second, first, 0)
    assert first["1.running_mean"].any()


def test_ranks_that_disagree_all_get_an_error(launched, uf_engine):
    for rank in launched(uf_engine).ranks:
        other_policy, nothing_to_train, more_batches = rank["faults"]
        assert other_policy.startswith("PolicyError: Process 1 has another policy")
        assert nothing_to_train == other_policy
        assert "same number of batches" in more_batches


def test_bytes_sent_follow_the_trainable_size(launched):
    everything = 9 * 6 + 7 * 8 + 9 * 8 + 9 * 3
    sizes = {"all": everything, "head": 9 * 3, "rows": 2 * 6}
    assert launched("torch").ranks[0]["bytes"] == {
        k: 4 * (n + 1) for k, n in sizes.items()
    }  # + loss


def test_an_unfreeze_that_the_users_ddp_cannot_follow_is_reported(launched):
    for rank in launched("torch-ddp").ranks:
        assert '"a.weight" became trainable after' in rank["own loop"]["error"]


def test_the_users_fsdp_loop_follows_an_unfreeze_and_keeps_frozen_rows(launched):
    moved = launched("torch-fsdp").ranks[0]["own loop"]
    assert np.flatnonzero(moved["embed.weight"]).tolist() == [1, 7]
    assert moved["a.weight"].all()
    assert not moved["a.bias"].any()
