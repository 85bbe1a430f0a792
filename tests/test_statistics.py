import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from analysis import tuning
from analysis.across import Across, Cell
from analysis.comparison import Comparison, Result, Variant
from analysis.statistics import LOOKS, Paired, Within, holm


def comparison(losses, steps=100, within=None):
    """From a table of final losses: a row for each variant, a column for each seed."""
    texts = dict.fromkeys(["training", "held-out"], {"digest": "same"})
    record = {"vocab_size": 400, "tokenizer": "same", "texts": texts, "parameters": 100}
    settings = {"steps": steps, "batch_size": 8, "context": 8}
    lines = [[[{"step": steps, "val_loss": x, "tokens_per_s": 9}] for x in row] for row in losses]
    rows = [[Result(None, settings, record, log) for log in row] for row in lines]
    return Comparison(
        [Variant(str(i), dict(enumerate(row))) for i, row in enumerate(rows)], within=within
    )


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


def across(gaps, rng, variants=1, noise=0.01):
    """Five seeds at 100, 300, 900... steps, where ten times the steps are worth one nat."""
    cells, luck = [], rng.normal(0, 0.05, 5)
    for number, gap in enumerate(gaps):
        steps = 100 * 3**number
        means = np.array([0] + [gap] * variants)[:, None] + 6 - np.log10(steps) + luck
        losses = means + rng.normal(0, noise, means.shape)
        cells.append(
            Cell({"steps": steps}, {"steps": str(steps)}, "", comparison(losses.tolist(), steps))
        )
    return Across(cells)


@pytest.mark.parametrize(("cells", "variants"), [(2, 1), (4, 2)])
def test_across_no_true_difference_at_most_about_5_percent_claim_anything(
    cells, variants, monkeypatch
):
    monkeypatch.setattr(Paired, "seeds_needed", lambda *_: None)
    rng = np.random.default_rng(0)
    reports = (across([0] * cells, rng, variants) for _ in range(1000))
    claims = sum(any(t.finding != "no detectable difference" for t in r.trends) for r in reports)
    assert 15 < claims < 60


@pytest.mark.parametrize(
    ("gaps", "finding"),
    [
        ([-0.1, -0.05, -0.01], "shrinks"),
        ([0.01, 0.05, 0.1], "grows"),
        ([-0.07, 0, 0.07], "changes sign"),
        ([-0.07, -0.07, -0.07], "holds"),
    ],
)
def test_a_planted_trend_is_found(gaps, finding):
    rng = np.random.default_rng(0)
    assert sum(across(gaps, rng).trends[0].finding == finding for _ in range(50)) >= 45


def test_a_difference_is_worth_its_share_of_tokens_and_is_never_extrapolated():
    report = across([-0.1] * 3, np.random.default_rng(0), noise=0.001)
    first, middle, last = (report.worth(report.trends[0], place) for place in range(3))
    assert first is None  # the variant has that loss before its shortest run ends
    for share, low, high in (*middle.values(), *last.values()):
        assert low < share < high and share == pytest.approx(10**-0.1, abs=0.005)


@given(st.integers(-6, 6), st.integers(1, 9))
def test_the_search_ends_with_a_worse_rate_on_each_side_of_the_best(best, stable):
    def loss(rate):
        return np.inf if np.log2(rate) >= best + stable else abs(np.log2(rate) - best)

    losses = tuning.search(1.0, loss)
    assert tuning.best(losses) == 2.0**best and {2.0 ** (best - 1), 2.0 ** (best + 1)} < {*losses}


@pytest.mark.parametrize(("truth", "variants"), [(0, 1), (0, 3), (0.01, 1), (-0.01, 2)])
def test_within_gives_at_most_5_percent_false_verdicts_wherever_it_stops(truth, variants):
    """At no difference, better and worse are false. At the margin itself, equal is."""
    rule, rng = Within(0.01, variants), np.random.default_rng(0)
    false = {0: {"better", "worse"}, 0.01: {"better", "equal"}, -0.01: {"worse", "equal"}}[truth]
    wrong = settled = 0
    for _ in range(1000):
        verdicts = set()
        baseline = rng.normal(0, 0.007, 5 * LOOKS[-1])
        for losses in rng.normal(truth, 0.007, (variants, len(baseline))):
            looks = (rule.verdict(Paired((losses - baseline)[: 5 * n].tolist())) for n in LOOKS)
            verdicts.add(next(filter(None, looks), None))
        wrong, settled = wrong + bool(verdicts & false), settled + (None not in verdicts)
    assert wrong <= 50 and settled > 950


def test_a_row_says_why_an_interval_that_excludes_zero_gets_no_verdict():
    base, gaps = np.array([3.0, 3.2, 2.9, 3.1]), np.array([0.005, 0.01, 0.015, 0.02])
    result = comparison([base, base + gaps, *[base] * 4])
    assert result.others[0].interval[0] > 0 and "corrected for 5 tests" in result.others[0].remark
    report = Across([Cell({"steps": n}, {"steps": str(n)}, "", result) for n in (1, 2)])
    assert "excludes zero" in report.verdict(report.cells[0], result.others[0])


def test_a_difference_does_not_grow_from_the_other_side_of_zero():
    noise = np.array([0.02, -0.02, 0.01, -0.01, 0])
    losses = [[[3.0] * 5, (3 + gap + noise * f).tolist()] for gap, f in ((-0.005, 1), (0.02, 1.01))]
    cells = [Cell({"steps": n}, {"steps": str(n)}, "", comparison(x)) for n, x in enumerate(losses)]
    assert Across(cells).trends[0].finding == "changes"
