"""The harness's arithmetic, on samples whose truth is known. Nothing here reads a clock."""

from contextlib import nullcontext

import numpy as np
import pytest
from scipy import stats

from unifreeze.bench._statistics import EXIT_CODES, Ratio, judge, paired_ratio, quotient, worst
from unifreeze.bench._timing import Question, sampler
from unifreeze.bench._timing import Variant as Lane
from unifreeze.bench._timing import time_interleaved as race


class Machine:
    """A shared machine: its speed wanders, each sample jitters, and some samples stall."""

    def __init__(self, seed, jitter=0.05):
        self.rng, self.jitter = np.random.default_rng(seed), jitter
        self.now, self.load, self.order = 0.0, 0.0, []

    def lane(self, name, seconds, heat=""):
        def sample(repeats):
            rng = self.rng
            self.load = 0.98 * self.load + rng.normal(0, 0.6 * self.jitter)
            stall = rng.uniform(1.5, 4) if rng.random() < 2 * self.jitter else 1
            taken = seconds * np.exp(self.load + rng.normal(0, self.jitter)) * stall
            self.now += taken * repeats
            self.order.append(name)
            return taken

        return Lane(sample, seconds, heat)

    def race(self, factor, limit, seconds=4.0, **options):
        costs = {"ours": 0.008 * factor, "theirs": 0.008, "twin": 0.008}
        lanes = {name: self.lane(name, cost) for name, cost in costs.items()}
        question = Question("ours", "theirs", limit, **options)
        return race(lanes, [question], ("twin", "theirs"), seconds, lambda: self.now)

    def verdict(self, factor, limit):
        times = self.race(factor, limit)
        return judge(times.ratio("ours", "theirs"), limit, times.ratio("twin", "theirs"))


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """A race starts with a full collection, which is slow once the engines are imported."""
    monkeypatch.setattr("unifreeze.bench._timing.cheap_collections", nullcontext)


@pytest.mark.parametrize("count", [6, 7, 9, 20, 101, 1500])
def test_bounds_are_those_of_the_sign_test(count):
    ratios = np.sort(np.random.default_rng(count).lognormal(size=count))
    rank = int(stats.binom.ppf(0.025, count, 0.5))
    found = paired_ratio([(3 * ratio, 3) for ratio in ratios])
    expected = np.median(ratios), ratios[rank - 1], ratios[-rank]
    assert (found.median, found.low, found.high) == pytest.approx(expected)


def test_five_pairs_give_no_bounds():
    with pytest.raises(ValueError, match="too few"):
        paired_ratio([(1.0, 1.0)] * 5)


def test_bounds_cover_the_truth_under_drift_and_stalls():
    found = [Machine(seed).race(1.2, None, 1, precision=0) for seed in range(200)]
    ratios = [times.ratio("ours", "theirs") for times in found]
    assert np.mean([ratio.low <= 1.2 <= ratio.high for ratio in ratios]) >= 0.9


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(0.9, 1.05, "pass"), (1.0, 1.1, "inconclusive"), (1.06, 1.1, "regression")],
)
def test_only_bounds_wholly_beyond_the_limit_fail(low, high, verdict):
    assert judge(Ratio(low, low, high, 20), 1.05) == verdict


@pytest.mark.parametrize("control", [Ratio(1.1, 1.08, 1.12, 20), Ratio(0.9, 0.88, 0.92, 20)])
@pytest.mark.parametrize("ratio", [Ratio(1.0, 0.99, 1.01, 20), Ratio(1.1, 1.09, 1.11, 20)])
def test_a_control_that_differs_from_itself_withholds_a_close_verdict(ratio, control):
    assert judge(ratio, 1.05, Ratio(1.0, 0.9, 1.1, 20)) != "inconclusive"
    assert judge(ratio, 1.05, control) == "inconclusive"
    assert judge(Ratio(2.0, 1.9, 2.1, 20), 1.05, control) == "regression"


def test_a_quotient_carries_the_error_of_both_runs():
    def ratio(median, error):
        return Ratio(median, median / np.exp(error), median * np.exp(error), 20)

    found, expected = quotient(ratio(0.6, 0.03), ratio(0.5, 0.04)), ratio(1.2, 0.05)
    assert (found.median, found.low, found.high) == pytest.approx(
        (1.2, expected.low, expected.high)
    )


def test_verdicts_combine_to_the_worst_and_have_exit_codes_of_their_own():
    assert worst(["pass", "inconclusive"]) == "inconclusive"
    assert worst(["inconclusive", "regression", "pass"]) == "regression"
    assert EXIT_CODES["pass"] == 0
    assert len({*EXIT_CODES.values(), 1, 2}) == 5


def test_unchanged_code_passes_on_a_noisy_machine():
    verdicts = [Machine(seed).verdict(1.0, 1.07) for seed in range(100)]
    assert "regression" not in verdicts
    assert verdicts.count("pass") >= 90


def test_a_slowdown_of_15_percent_is_flagged_on_a_noisy_machine():
    verdicts = [Machine(seed).verdict(1.15, 1.07) for seed in range(100)]
    assert "pass" not in verdicts
    assert verdicts.count("regression") >= 90


def test_sampling_stops_once_the_answer_is_clear_but_not_before_it_is_precise():
    assert Machine(0, jitter=0.01).race(0.5, 1.0).ratio("ours", "theirs").pairs == 8
    precise = Machine(0).race(0.5, 1.0, 60, precision=0.02).ratio("ours", "theirs")
    assert precise.high / precise.low < 1.02**2


def test_a_race_with_no_time_still_has_bounds():
    assert Machine(0).race(1.0, 1.0, seconds=0).ratio("ours", "theirs").pairs == 6


def test_sides_of_a_heat_run_together_and_in_every_order():
    machine = Machine(0)
    lanes = {name: machine.lane(name, 0.01, heat=name[0]) for name in ("a1", "a2", "b1", "b2")}
    questions = [Question("a1", "a2", None, precision=0)]
    race(lanes, questions, ("b1", "b2"), 20, lambda: machine.now)
    rounds = {tuple(machine.order[at : at + 4]) for at in range(0, len(machine.order), 4)}
    assert len(rounds) == 8
    assert all(first[0] == second[0] for first, second, *_ in rounds)


def test_a_sample_includes_work_that_ends_after_the_steps_return(monkeypatch):
    spent = []
    monkeypatch.setattr("time.perf_counter", lambda: sum(spent))
    assert sampler(lambda: spent.append(1), lambda: spent.append(8))(4) == 3
