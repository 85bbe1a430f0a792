"""--negatives: the estimate, and the promises that hold with it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    TINY,
    assert_same_run,
    column,
    finish,
    random_model,
    resume,
    start,
    torchrun,
    train,
    words,
)
from hypothesis import given
from hypothesis import strategies as st

import eval as eval_command
import nanoglu
import train as train_command
from configs.settings import Settings
from data.corpus import prepare
from runtime.job import Job
from runtime.shortcuts import SampledSoftmax
from runtime.store.options import read_options

SAMPLED = "--negatives 16"


def sampler(weights, negatives):
    softmax = object.__new__(SampledSoftmax)
    softmax.settings, softmax.weights = Settings(negatives=negatives), weights
    return softmax


@given(st.lists(st.integers(0, 499) | st.just(-100), min_size=1), st.integers(1, 600))
def test_the_candidates_are_the_targets_and_enough_other_tokens(targets, negatives):
    weights, present = np.random.default_rng(0).random(500) + 0.1, list(set(targets) - {-100})
    if not (drawn := sampler(weights, negatives).draw(1, np.array(present, int))):
        assert len(present) + negatives > 500 - 64
        return
    ids, log_counts, places = drawn
    assert ids[places[present]].tolist() == present and (np.diff(ids) > 0).all()
    assert len(ids) >= len(present) + negatives
    assert not log_counts[places[present]].any() and (log_counts >= 0).all()


def test_the_softmaxs_denominator_is_estimated_without_bias():
    softmax, terms = (
        sampler(1 / np.arange(1, 2001) ** 0.75, 30),
        np.random.default_rng(0).random(2000),
    )
    draws = (softmax.draw(step, np.arange(5, 25)) for step in range(3000))
    estimates = [(terms[ids] * np.exp(log_counts)).sum() for ids, log_counts, _ in draws]
    assert np.mean(estimates) == pytest.approx(terms.sum(), rel=0.015)


@pytest.mark.parametrize("tied", [True, False])
def test_the_loss_and_its_gradients_are_those_of_a_masked_softmax(text, tied):
    settings, model = (
        Settings(data=(str(text),), vocab_size=400, negatives=8),
        random_model(tie_embeddings=tied),
    )
    tokens = prepare(settings).train
    batch = tokens.batch(1, 4, 16, 0)
    batch[1, 0, :5] = -100
    candidates = SampledSoftmax(settings, tokens, model, Job("cpu", "fp32")).candidates(1, batch)
    inputs, targets = torch.from_numpy(batch)
    mask = torch.full([400], -torch.inf).index_put([candidates.ids], candidates.log_counts)
    assert mask.isinf().sum() > 200
    expected = F.cross_entropy((model(inputs) + mask).flatten(0, 1), targets.flatten())
    found = model(inputs, targets, candidates=candidates)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(n, [*model.parameters()]) for n in (found, expected))
    )


@pytest.mark.slow
def test_an_edit_to_the_forward_pass_keeps_it_and_is_trained_on(clone):
    clone.train(SAMPLED, "--steps 3 --out plain")
    clone.git("init", "-q")
    clone.git("apply", ROOT / "docs/ideas/soft-cap.patch")
    assert "full softmax" not in clone.train(SAMPLED, "--steps 3 --out capped").err
    clone.train("--steps 3 --out full")
    assert len({column(run, "train_loss")[0] for run in ("plain", "capped", "full")}) == 3


@pytest.mark.parametrize("flags", ["", "--no-tie-embeddings", "--precision bf16"])
def test_it_learns_as_the_full_softmax_does_and_is_scored_exactly(text, flags, capsys):
    full, run = (train(text, f"run{n}", flags, "--steps 40 --negatives", n) for n in (0, 16))
    assert column(run, "train_loss") != column(full, "train_loss")
    assert column(run, "val_loss") == pytest.approx(column(full, "val_loss"), rel=0.05)
    capsys.readouterr()
    eval_command.main(words(run, "--json"))
    exact = json.loads(capsys.readouterr().out)["val_loss"]
    assert column(run, "val_loss")[-1] == pytest.approx(
        exact, rel=3e-3 if "bf16" in flags else 1e-5
    )


def test_a_resume_and_micro_batches_change_nothing(text):
    flags = SAMPLED, "--warmup 0 --decay 0 --eval-every 4"
    whole, run = train(text, "whole", *flags, "--steps 8"), train(text, "run", *flags, "--steps 4")
    resume(run, "--steps 8")
    assert_same_run(whole, run)
    pieces = train(text, "pieces", *flags, "--steps 8 --micro-batch-size 2")
    assert column(pieces, "train_loss") == pytest.approx(column(whole, "train_loss"), abs=1e-4)


def test_only_a_conversations_answers_count():
    rows = [
        {"prompt": f"What is {n} and one?", "completion": f"It is {n + 1}."} for n in range(200)
    ]
    Path("talks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    full, run = (train("talks.jsonl", f"run{n}", "--steps 30 --negatives", n) for n in (0, 64))
    assert column(run, "train_loss") != column(full, "train_loss")
    assert column(run, "val_loss") == pytest.approx(column(full, "val_loss"), rel=0.1)


class Smoothed(nanoglu.Llama):
    def forward(self, tokens, targets=None, **options):
        logits = super().forward(tokens, **options)
        if targets is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.1)


def test_it_steps_aside_for_a_loss_that_ignores_the_candidates_and_says_so(text, capsys):
    shape = {"data": text, "dim": 24, "vocab_size": 400, "context": 16, "steps": 3, "log_every": 1}
    full, asked = (nanoglu.fit(model=Smoothed, negatives=n, **shape) for n in (0, 16))
    assert column(asked, "train_loss") == column(full, "train_loss")
    assert capsys.readouterr().err.count("takes the full softmax") == 1


def test_only_the_small_presets_have_it_and_a_stored_config_does_not_gain_it():
    Path("old.toml").write_text("steps = 3\n")
    for config in "old.toml", "gpu-124m", "tinystories-15m", "compare":
        settings, _ = read_options(["--config", config])
        assert not (settings.negatives or settings.fit_vocab)
    assert read_options([])[0].negatives


@pytest.mark.slow
def test_it_compiles_once_although_the_candidates_change_in_number(text, monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setattr("runtime.shortcuts.ROUND", 1)
    flags, graphs = words(TINY, SAMPLED, "--steps 8 --layers 1 --data", text), []
    settings, _ = read_options([*flags, "--compile", "on", "--out", "run"])
    train_command.train(
        settings, on_step=lambda *_: graphs.append(counters["stats"]["unique_graphs"])
    )
    assert graphs[0] == graphs[-1] > 0
    eager = train(text, "eager", SAMPLED, "--steps 8 --layers 1")
    assert column("run", "train_loss") == pytest.approx(column(eager, "train_loss"), abs=1e-3)


@pytest.mark.slow
def test_two_processes_match_one(text):
    flags = SAMPLED, "--steps 8 --no-tie-embeddings"
    finish(start(torchrun(), ROOT / "train.py", TINY, *flags, "--out two --data", text))
    one = train(text, "one", *flags)
    assert column("two", "train_loss") == pytest.approx(column(one, "train_loss"), abs=1e-4)
