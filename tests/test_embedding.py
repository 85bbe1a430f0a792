"""--embed-init."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, column, random_model, refusal, train, words

import train as train_command
from data.corpus import prepare
from runtime.shortcuts import start_from_text, token_vectors
from runtime.store.folder import read_run_settings
from runtime.store.options import read_options


def test_it_gives_a_head_start(text):
    counted, random = (train(text, f"run{n}", "--steps 15 --embed-init", n) for n in (3, 0))
    assert column(random, "train_loss")[0] == pytest.approx(math.log(400), abs=0.3)
    assert column(counted, "val_loss")[-1] < column(random, "val_loss")[-1] - 0.2


def test_tokens_with_like_neighbours_get_like_vectors():
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(5, (4000,), generator=generator) + 5 * (torch.arange(4000) % 4)

    class Text:  # a token of the first five, then one of the second five, and so on
        spread_sample = ids.numpy

    vectors = F.normalize(token_vectors(Text(), 20, 16, seed=0))
    kind = torch.arange(20) // 5
    alike, cosines = kind == kind[:, None], vectors @ vectors.T
    assert cosines[alike].min() > cosines[~alike].max() + 0.5


def test_the_held_out_text_plays_no_part(text):
    Path("a.txt").write_text("A heron counts the boats. " * 20)
    Path("b.txt").write_text("Quite unlike: 12 + 34 = 46? " * 20)
    a, b = (train(text, n, "--steps 2 --embed-init 3 --val-data", f"{n}.txt") for n in "ab")
    assert column(a, "train_loss") == column(b, "train_loss")


def test_only_the_default_preset_size_and_minutes_turn_it_on(text):
    Path("mine.toml").write_text("dim = 48\n")
    assert read_options([])[0].embed_init
    assert read_options(words("--size 0.3M --data", text))[0].embed_init
    mine = read_options(words("--config mine.toml"))[0]
    assert (mine.embed_init, mine.layers, mine.steps, mine.momentum) == (0, 3, 500, 0.9)


def test_a_fine_tuned_model_keeps_its_embedding(trained, text):
    flags = words("--init-from", trained, "--data", text)
    assert read_options(flags) == read_options([*flags, "--config", "default"])
    assert "--embed-init" in refusal(train_command.main, [*flags, "--embed-init", "1"])


@pytest.mark.parametrize("name", ["embed_tokens", "norm"])
def test_a_model_with_parts_of_its_own_is_left_as_it_was(name, text, capsys):
    model = random_model()
    setattr(model, name, torch.nn.Sequential(getattr(model, name)))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    settings = read_options(words(TINY, "--data", text))[0]
    start_from_text(model, prepare(settings, None).train, 3, 0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "--embed-init is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "random", "counted"),
    [
        ("--dim 144 --layers 3", 0.02, 0.02),
        ("--dim 240 --layers 6", 0.015, 0.01),
        ("--dim 144 --layers 4 --optimizer adamw", 0.003, 0.0036),
        ("--dim 240 --layers 6 --optimizer adamw", 0.0018, 0.00097),
    ],
)
def test_only_a_head_start_changes_the_default_learning_rate(flags, random, counted):
    rates = [read_options(words(flags, "--embed-init", n))[0].lr for n in (0, 4.5)]
    assert rates == [random, counted]


@pytest.mark.slow
def test_ones_own_run_goes_on_by_the_default_recipe_and_ends_lower_than_by_fine_tuning():
    first = "--dim 48 --layers 1 --context 32 --vocab-size 1000 --max-bytes 300000 --val-bytes 9000"
    train_command.main(words(first, "--steps 20 --out first"))
    ways = {"on": "", "plain": "--no-refresh-embedding", "tuned": "--config finetune"}
    for name, flags in ways.items():
        more = "--max-bytes 900000 --val-bytes 9000 --steps 20 --batch-size 16 --init-from first"
        train_command.main(words(more, flags, "--out", name))
    on, plain, tuned = (column(name, "val_loss")[-1] for name in ways)
    assert on < plain < tuned
    assert read_run_settings(Path("on")).optimizer == "muon"
