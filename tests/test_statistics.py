import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from analysis.comparing import tuning
from analysis.comparing.judge import UNDETECTED, Judgement
from analysis.comparing.results import Cell, Result, Variant
from analysis.comparing.statistics import LOOKS, Paired, holm
from runtime.store.earlier.files import upgrade_record
from runtime.store.options import read_options


def paired(values):
    return Paired(dict(enumerate(map(float, values))))


def cell(losses, steps=None):
    """From a table of final losses: a row for each variant, a column for each seed."""
    texts = dict.fromkeys(["training", "held-out"], {"digest": "same"})
    record = {"vocab_size": 400, "tokenizer": "same", "texts": texts, "parameters": 100}
    record = upgrade_record(record)
    settings = {"steps": steps or 100, "batch_size": 8, "context": 8}
    rows = [
        [Result(None, settings, record, [{"val_loss": float(x)}]) for x in row] for row in losses
    ]
    variants = [Variant(str(i), dict(enumerate(row))) for i, row in enumerate(rows)]
    return Cell(variants, {"steps": steps}, {"steps": str(steps)}) if steps else Cell(variants)


def gaps(losses, margin=None):
    return list(Judgement([cell(losses)], margin).gaps.values())


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(Paired, "seeds_needed", lambda *_: None)


@given(st.integers(2, 30), st.integers(0, 999))
def test_intervals_and_p_values_are_scipys(seeds, seed):
    a, b = np.random.default_rng(seed).normal(3, 0.02, (2, seeds))
    ours, theirs = paired(a) - paired(b), stats.ttest_rel(a, b)
    assert ours.p_value() == pytest.approx(theirs.pvalue)
    assert ours.interval() == pytest.approx(tuple(theirs.confidence_interval(0.95)))


def test_holm_steps_down_and_stops_at_the_first_miss():
    assert holm([0.04, 0.01, 0.02]) == [True, True, True]
    assert holm([0.04, 0.01, 0.03]) == [False, True, False]
    assert holm([0.02, 0.02, 0.02]) == [False, False, False]


@pytest.mark.parametrize(("variants", "seeds"), [(2, 3), (3, 5), (9, 5)])
def test_with_no_true_difference_at_most_about_5_percent_give_any_verdict(variants, seeds, quick):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(1500):
        losses = rng.normal(3, 0.05, seeds) + rng.normal(0, 0.01, (variants, seeds))
        alarms += any(gap.verdict in ("better", "worse") for gap in gaps(losses))
    assert 0.025 < alarms / 1500 < 0.064


def test_pairing_finds_differences_smaller_than_the_spread_between_seeds():
    base, noise = np.array([3.0, 3.2, 2.9, 3.1]), np.array([0.001, -0.001, 0.002, -0.002])
    found = gaps(
        [base, base - 0.02 + noise, base + 0.02 + noise, base + 0.002 + noise, base + 1e-5]
    )
    assert [gap.verdict for gap in found] == ["better", "worse", UNDETECTED, UNDETECTED]
    assert found[0].mean == pytest.approx(-0.02)
    assert "seeds would settle it" in found[2].remark and "rounding" in found[3].remark


def test_the_seeds_needed_are_those_of_power_tables():
    # A paired t-test at 5% has 80% power for half a deviation from 34 pairs on, for one from 10.
    assert paired([-0.5, 0.5, 1.5]).seeds_needed(1) == 34
    assert paired([0, 1, 2]).seeds_needed(1) == 10


def test_one_seed_or_a_diverged_baseline_cannot_tell():
    (lone,) = gaps([[3.0], [2.0]])
    assert (lone.verdict, lone.interval, lone.mean) == ("cannot tell", None, -1)
    (gap,) = gaps([[3.0, 3.1, 999.0], [2.0, 2.1, 2.2]])
    assert (gap.verdict, gap.remark) == ("cannot tell", "the baseline diverged")


def across(true_gaps, rng, variants=1):
    """Five seeds at 100, 300, 900... steps, where ten times the steps are worth one nat."""
    cells, luck = [], rng.normal(0, 0.05, 5)
    for number, gap in enumerate(true_gaps):
        steps = 100 * 3**number
        means = np.array([0] + [gap] * variants)[:, None] + 6 - np.log10(steps) + luck
        cells.append(cell(means + rng.normal(0, 0.01, means.shape), steps))
    return Judgement(cells)


@pytest.mark.parametrize(("cells", "variants"), [(2, 1), (4, 2)])
def test_across_no_true_difference_at_most_about_5_percent_claim_anything(cells, variants, quick):
    rng, claims = np.random.default_rng(0), 0
    for judged in (across([0] * cells, rng, variants) for _ in range(1000)):
        tests = [*judged.gaps.values(), *(trend.change for trend in judged.trends)]
        claims += any(not test.verdict.startswith("no detectable") for test in tests)
    assert 15 < claims < 60


@pytest.mark.parametrize(
    ("true_gaps", "finding"),
    [
        ([-0.1, -0.05, -0.01], "changes"),
        ([-0.07, 0, 0.07], "changes"),
        ([-0.07] * 3, "no detectable change"),
    ],
)
def test_a_planted_trend_is_found(true_gaps, finding, quick):
    rng = np.random.default_rng(0)
    assert sum(across(true_gaps, rng).trends[0].change.verdict == finding for _ in range(50)) >= 45


def search(loss, start=1.0):
    losses = {}
    while rates := tuning.next_trials(start, losses):
        losses |= {rate: loss(rate) for rate in rates}
    return losses


@given(st.integers(-6, 6), st.integers(1, 9))
def test_the_search_ends_with_a_worse_rate_on_each_side_of_the_best(best, stable):
    losses = search(
        lambda rate: np.inf if np.log2(rate) >= best + stable else abs(np.log2(rate) - best)
    )
    assert tuning.best(losses) == 2.0**best and {2.0 ** (best - 1), 2.0 ** (best + 1)} < {*losses}


def test_the_search_goes_on_past_a_dip_that_is_only_noise():
    curve = {
        0.00125: 4.9,
        0.0025: 4.75,
        0.005: 4.716,
        0.01: 4.74,
        0.02: 4.815,
        0.04: 4.812,
        0.08: 4.9,
    }
    assert tuning.best(search(curve.__getitem__, 0.04)) == 0.005


def test_the_search_begins_around_the_rate_that_was_measured_best():
    assert 0.08 in tuning.next_trials(tuning.first_guess(read_options([], "compare")[0]), {})
    assert tuning.first_guess(read_options([])[0]) == pytest.approx(0.02)


@pytest.mark.parametrize(("truth", "variants"), [(0, 1), (0, 3), (0.01, 1), (-0.01, 2)])
def test_within_gives_at_most_5_percent_false_verdicts_wherever_it_stops(truth, variants):
    """At no difference, better and worse are false. At the margin itself, equal is."""
    false = {0: {"better", "worse"}, 0.01: {"better", "equal"}, -0.01: {"worse", "equal"}}[truth]
    rng, wrong, settled = np.random.default_rng(0), 0, 0
    for _ in range(300):
        losses = 3 + rng.normal([[0]] + [[truth]] * variants, 0.007, (1 + variants, 5 * LOOKS[-1]))
        looks = zip(*(gaps(losses[:, : 5 * n], 0.01) for n in LOOKS), strict=True)
        verdicts = {
            next((g.verdict for g in each if g.verdict != UNDETECTED), None) for each in looks
        }
        wrong, settled = wrong + bool(verdicts & false), settled + (None not in verdicts)
    assert wrong <= 15 and settled > 280


def test_a_row_says_why_an_interval_that_excludes_zero_gets_no_verdict():
    base, more = np.array([3.0, 3.2, 2.9, 3.1]), np.array([0.005, 0.01, 0.015, 0.02])
    gap = gaps([base, base + more, *[base] * 4])[0]
    assert gap.interval[0] > 0 and "corrected for 5 tests" in gap.remark
