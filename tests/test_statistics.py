import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from analysis.comparison import Comparison, Result, Variant
from analysis.statistics import Paired, holm


def comparison(losses):
    """From a table of final losses: a row for each variant, a column for each seed."""
    record = {"vocab_size": 400, "tokenizer": "same", "texts": {"held-out": {"digest": "same"}}}
    rows = [[Result(None, {}, record, [{"val_loss": x}]) for x in row] for row in losses]
    return Comparison([Variant(str(i), dict(enumerate(row))) for i, row in enumerate(rows)])


@given(st.integers(2, 30), st.integers(0, 999))
def test_intervals_and_p_values_are_scipys(seeds, seed):
    a, b = np.random.default_rng(seed).normal(3, 0.02, (2, seeds))
    ours, theirs = Paired(list(a - b)), stats.ttest_rel(a, b)
    assert ours.p_value == pytest.approx(theirs.pvalue)
    assert ours.interval == pytest.approx(tuple(theirs.confidence_interval(0.95)))


def test_holm_steps_down_and_stops_at_the_first_miss():
    assert holm([0.04, 0.01, 0.02]) == [True, True, True]
    assert holm([0.04, 0.01, 0.03]) == [False, True, False]
    assert holm([0.02, 0.02, 0.02]) == [False, False, False]


@pytest.mark.parametrize(("variants", "seeds"), [(2, 3), (3, 5), (9, 5)])
def test_with_no_true_difference_at_most_about_5_percent_give_any_verdict(
    variants, seeds, monkeypatch
):
    monkeypatch.setattr(Paired, "seeds_needed", lambda *_: None)  # for speed
    rng = np.random.default_rng(0)
    alarms = 0
    for _ in range(2000):
        losses = rng.normal(3, 0.05, seeds) + rng.normal(0, 0.01, (variants, seeds))
        alarms += any(v.verdict in ("better", "worse") for v in comparison(losses.tolist()).others)
    assert 0.025 < alarms / 2000 < 0.062


def test_pairing_finds_differences_smaller_than_the_spread_between_seeds():
    base = np.array([3.0, 3.2, 2.9, 3.1])
    noise = np.array([0.001, -0.001, 0.002, -0.002])
    result = comparison(
        [base, base - 0.02 + noise, base + 0.02 + noise, base + 0.001 + noise, base]
    )
    assert [v.verdict for v in result.others] == [
        "better",
        "worse",
        *["no detectable difference"] * 2,
    ]
    assert result.others[0].difference == pytest.approx(-0.02)
    assert "seeds would settle it" in result.others[2].remark


def test_the_seeds_needed_are_those_of_power_tables():
    # A paired t-test at 5% has 80% power for half a deviation from 34 pairs on, for one from 10.
    assert Paired([-0.5, 0.5, 1.5]).seeds_needed(1) == 34
    assert Paired([0, 1, 2]).seeds_needed(1) == 10


def test_one_seed_or_a_diverged_baseline_cannot_tell():
    (lone,) = comparison([[3.0], [2.0]]).others
    assert (lone.verdict, lone.interval, lone.difference) == ("cannot tell", None, -1)
    result = comparison([[3.0, 3.1, 999.0], [2.0, 2.1, 2.2]])
    assert [v.verdict for v in result.variants] == ["diverged", "cannot tell"]
