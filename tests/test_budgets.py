"""Judging at equal cost: counted FLOPs, --equal, the multiplier, ladders and the listing."""

import csv
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TINY, column, prose, refusal, train, words
from test_compare import run
from test_statistics import cell

import compare
import train as train_command
from analysis.comparing.findings import describe_best
from analysis.comparing.judge import Judgement
from analysis.comparing.multiplier import Curve, Multiplier, course
from analysis.comparing.spreadsheet import as_csv
from configs.settings import Settings
from model import Llama
from runtime.flops import count_flops, count_without_weights
from runtime.store.folder import read_record

SHAPE = Settings(
    vocab_size=400, dim=48, layers=2, heads=6, kv_heads=2, context=32, precision="fp32"
)


def formula(settings, parameters):
    return 6 * parameters + 12 * settings.layers * settings.dim * settings.context


def test_the_count_of_the_stock_model_agrees_with_the_formula_and_leaves_no_gradient():
    model = Llama(SHAPE.model_config())
    counted = count_flops(model, SHAPE, is_sampled=False)
    assert counted == pytest.approx(formula(SHAPE, SHAPE.model_config().parameters), rel=0.02)
    assert counted == count_without_weights(SHAPE)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_sampled_softmax_counts_only_its_candidates(text):
    flags = "--steps 1 --batch-size 2 --negatives"
    full, sampled = (read_record(train(text, n, flags, n))["flops_per_token"] for n in ("0", "8"))
    assert full - sampled == 6 * 48 * (400 - 64)


@pytest.mark.slow
@pytest.mark.parametrize("patch", ["looped", "experts"])
def test_a_run_and_a_dry_run_count_what_an_edit_computes(clone, patch):
    clone.git("init", "-q")
    clone.git("apply", ROOT / f"docs/ideas/{patch}.patch")
    clone.train("--steps 1 --out run")
    stock = count_without_weights(SHAPE)
    blocks, router = stock - 6 * 48 * 400, 2 * 6 * 48 * 8
    expected = stock + (blocks if patch == "looped" else router)
    assert read_record(Path("run"))["flops_per_token"] == expected
    assert f"{expected:,} FLOPs a token" in clone.train("--dry-run").out


@pytest.mark.slow
def test_equal_tokens_and_flops_give_other_steps(text):
    found = run(text, "--seeds 1 --vary batch-size=8,16,4 --equal tokens")["variants"]
    assert [len(column(Path("out", v["runs"][0]), "train_loss")) for v in found] == [6, 3, 12]
    Path("out").rename("tokens")
    one, three = run(text, "--seeds 1 --vary layers=1,3 --equal flops --steps 20")["variants"]
    assert three["steps"] < 12 and three["flops"] == pytest.approx(one["flops"], rel=0.06)
    assert "FLOPs of training" in Path("out/loss.svg").read_text("utf-8")
    assert "cannot also" in refusal(run, text, "--vary steps=1,2 --equal flops")


def test_equal_seconds_are_timed_once_and_stored(text, monkeypatch):
    speeds = [[100.0, 50.0], [100.0, 100.0]]

    def time_in_turns(pool, sides, timed, rounds):
        for figures, speed in zip(timed.values(), speeds.pop(0), strict=True):
            figures["tokens_per_s"] = {0: speed, 1: speed / 4}  # The second round is a busy one.

    monkeypatch.setattr("analysis.comparing.budget.time_in_turns", time_in_turns)
    for _ in range(2):
        found = run(text, "--seeds 1 --ffn swiglu gelu --equal seconds")
        assert [variant["steps"] for variant in found["variants"]] == [6, 3]
    assert "Reused 2 of 2 runs" in found["notes"][-1]


def test_timings_that_may_be_equal_give_equal_steps(text, monkeypatch):
    def time_in_turns(pool, sides, timed, rounds):
        timed["swiglu"]["tokens_per_s"] = {0: 100.0, 1: 100.0, 2: 100.0}
        timed["gelu"]["tokens_per_s"] = {0: 150.0, 1: 90.0, 2: 140.0}

    monkeypatch.setattr("analysis.comparing.budget.time_in_turns", time_in_turns)
    found = run(text, "--seeds 1 --ffn swiglu gelu --equal seconds")
    assert [variant["steps"] for variant in found["variants"]] == [6, 6]


def with_lengths(losses, others, flops=(1, 1)):
    """`others` has the baseline's losses by its steps, where its own are 100."""
    made = cell(losses)
    for variant, each in zip(made.variants, flops, strict=True):
        for result in variant.runs.values():
            result.record = result.record | {"flops_per_token": each}
    made.variants[0].lengths = {n: cell([row], n).variants[0] for n, row in others.items()}
    return made


def multiplier(made):
    return next(iter(Judgement([made]).gaps.values())).multiplier


@pytest.mark.parametrize("truth", [0.7, 1.0, 1.6])
def test_the_interval_of_a_multiplier_covers_the_truth(truth):
    rng, covered = np.random.default_rng(0), 0

    def losses(length, seeds):
        return 3 - 0.2 * math.log(length) + rng.normal(0, 0.008, seeds)

    for _ in range(200):
        others = {50: losses(0.5, 4), 200: losses(2, 4)}
        found = multiplier(with_lengths([losses(1, 16), losses(truth, 16)], others, (1, 2)))
        covered += found.low <= truth / 2 <= found.high
        assert found.high / found.low < 1.35
    assert covered >= 186


def test_no_multiplier_is_extrapolated_or_taken_from_a_curve_that_turns_up():
    base, noise = np.full(4, 3.0), np.array([-1, 1, -1, 1]) / 1000
    far = with_lengths([base, base + 0.5 + noise], {50: base + 0.1 + noise})
    assert multiplier(far) is None
    assert Curve(far.variants[0], "val_loss").next_lengths([(0.49, 0.51)]) == {25}
    assert Curve(far.variants[0], "val_loss").next_lengths([(-0.2, -0.1)]) == {200}
    assert multiplier(with_lengths([base, base - 0.1 + noise], {200: base + 0.1 + noise})) is None


@pytest.mark.slow
def test_the_baseline_with_half_as_many_steps_again_is_worth_its_compute():
    compare.main(words("--vary steps=80,120 --seeds 4 --lr 0.04 --max-bytes 2000000 --out out"))
    longer = json.loads(Path("out/results.json").read_text())["variants"][1]
    assert longer["verdict"] == "better with 1.50 times the tokens"
    low, high = longer["multiplier_interval"]
    assert low < longer["multiplier"] < high and longer["multiplier"] == pytest.approx(1, abs=0.15)
    assert f"worth {longer['multiplier']:.2f} times" in Path("out/report.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("first", "last", "word"),
    [
        (1.1, 1.3, "grows"),
        (0.9, 0.7, "grows"),
        (1.1, 1.12, "holds"),
        (1.3, 1.0, "fades"),
        (1.041, 0.9605, "fades"),
        (1.1, 0.9, "reverses"),
        (1.06, 1.0, "cannot tell"),
    ],
)
def test_what_becomes_of_a_gain(first, last, word):
    assert course(*(Multiplier(x, x - 0.04, x + 0.04) for x in (first, last))) == word


@pytest.mark.slow
def test_depth_width_and_steps_grow_with_the_size(capsys):
    compare.main(words("--across size=0.1M,1.6M --ffn swiglu gelu --max-epochs 99 --dry-run"))
    said = capsys.readouterr().out
    shapes = re.findall(r"dim (\d+), (\d+) layers.*?training  ([\d,]+) steps", said, re.DOTALL)
    small, twin, large, _ = ([int(n.replace(",", "")) for n in shape] for shape in shapes)
    assert small == twin and small[0] < large[0] and small[1] <= large[1] and small[2] < large[2]
    for tokens in re.findall(r"([\d.]+) tokens for each parameter", said):
        assert float(tokens) == pytest.approx(20, rel=0.05)
    assert "--dropout" not in said  # The ladder sets it, and the user has not.


def test_a_sweep_names_its_best_and_those_that_are_not_told_from_it():
    made = cell([[3.2, 3.21, 3.19], [3.0, 3.02, 2.98], [3.02, 3.0, 3.01]])
    said = describe_best(Judgement([made]), made)
    assert said == "The best mean is that of 1. These seeds do not tell it from 2."


def test_a_folder_lists_its_runs_best_first(text, capsys):
    for name, rate in ("a", 0.001), ("deep/b", 0.02):
        train(text, f"all/{name}", "--steps 5 --lr", str(rate))
    Path("other.txt").write_text(prose(9000, 1), "utf-8")
    train("other.txt", "all/c", "--steps 1")
    capsys.readouterr()
    compare.main(["all"])
    _, same, _, other = capsys.readouterr().out.split("\n\n")
    header, _, best, worst = ([c.strip() for c in row.split("|")] for row in same.splitlines())
    assert (header[4:-1], best[1], best[4], worst[1]) == (["lr"], "all/deep/b", "0.02", "all/a")
    assert "all/c" in other
    Path("empty").mkdir()
    assert "no run under" in refusal(compare.main, ["empty"])


def test_the_spreadsheet_has_the_reports_figures_and_replaces_no_file_of_the_users(text):
    found = run(text, "--seeds 2 --ffn swiglu gelu")
    with open("out/results.csv", encoding="utf-8-sig") as file:
        _, row = csv.DictReader(file)
    assert float(row["difference"]) == found["variants"][1]["difference"]
    del found["files"]  # as an earlier release wrote it
    Path("out/results.json").write_text(json.dumps(found))
    assert "results.csv" in refusal(run, text, "--seeds 2 --ffn swiglu gelu")


def test_a_name_is_no_formula_in_a_spreadsheet():
    lines = as_csv([{"name": " =1+1", "gap": -0.5}, {"name": "@a\n+b"}]).decode().splitlines()
    assert lines[1:] == ["'=1+1,-0.5", "'@a +b,"]


def test_an_extended_run_and_its_repeat_differ_in_their_history(text, capsys):
    train(text, "extended", "--steps 3")
    train_command.main(words("--resume extended --steps 6"))
    train_command.main(words(TINY, "--config extended/config.toml --out repeat"))
    compare.main(words("repeat extended --out out"))
    said = capsys.readouterr().out
    assert "history (unbroken, extended at step 3 from --steps 3)" in said
