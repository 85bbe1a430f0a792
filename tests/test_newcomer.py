"""What someone meets first: the help, the hints, the first lines and the exercises."""

import re
from pathlib import Path

import pytest
from helpers import ROOT, TINY, refusal, train, words

import compare
import eval as eval_command
import sample
import train as train_command
from common.code import code_digest
from configs.settings import TYPES, flag
from runtime.store.options import read_options


def test_the_help_opens_with_ten_flags_and_has_every_other_once_in_a_group(capsys):
    with pytest.raises(SystemExit, match="0"):
        train_command.main(["--help"])
    _, first, *others = re.split(r"(?m)^[a-z ]+:\n", capsys.readouterr().out)
    groups = [re.findall(r"(?m)^  (--[\w-]+)", group) for group in (first, *others)]
    assert groups[0][0] == "--data" and len(groups[0]) == 10 and len(others) == 5
    assert sorted(sum(groups, [])) == sorted(map(flag, [*TYPES, "config", "resume"]))


@pytest.mark.parametrize(
    ("command", "typed", "hint"),
    [
        (train_command, "--n_layer=4", "here that is --layers"),
        (train_command, "--block_size 64", "here that is --context"),
        (train_command, "--max_iters=9", "here that is --steps"),
        (train_command, "--learning-rate 0.1", "here that is --lr"),
        (train_command, "--hidden_size 64", "here that is --dim"),
        (train_command, "--warmup_iters=100", "--warmup, which is a share of the steps"),
        (train_command, "book.txt", "did you mean --data book.txt?"),
        (train_command, "--steps 3 book.txt", "did you mean --data book.txt?"),
        (train_command, "stories", "did you mean --config stories?"),
        (train_command, "run", "did you mean --resume run?"),
        (compare, "book.txt", "did you mean --data book.txt?"),
        (eval_command, "run book.txt", "did you mean --data book.txt?"),
        (sample, "run --start=Hi", "here that is --prompt"),
        (sample, "run --prompt Once upon a time", "--prompt 'Once upon a time'"),
        (sample, "--prompt Once upon a time", "--prompt 'Once upon a time'"),
        (sample, "--prompt Once upon", "--prompt 'Once upon'"),
        (sample, "run Once upon", "--prompt 'Once upon'"),
        (sample, ["Once upon"], "--prompt 'Once upon'"),
        (sample, "rnu --prompt Once", "rnu: no such run"),
    ],
)
def test_a_likely_mistake_gets_the_right_hint(command, typed, hint):
    Path("book.txt").write_text("A book.")
    Path("run").mkdir()
    Path("run/config.toml").touch()
    assert hint in refusal(command.main, words(typed))


def test_a_mistyped_path_is_not_looked_up_on_the_hub_in_silence(monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    refusal(train_command.main, words("--data texst/book"))
    assert "no file or folder texst/book here" in capsys.readouterr().err
    assert "no file or folder here" in refusal(sample.main, ["rnus/swiglu-1"])


def test_the_first_lines_name_the_preset_and_the_glossary_and_break_no_word(
    text, monkeypatch, capsys
):
    monkeypatch.setattr("common.messages.screen_width", lambda: 60)
    train(text, "run", "--steps 1 --config plain")
    said = capsys.readouterr().err.partition("A sample from")[0]
    assert "the plain preset, in place of the default preset" in " ".join(said.split())
    assert "glossary" in said
    assert all(len(line) <= 60 or " " not in line.strip() for line in said.splitlines())
    first_quotation = re.search(r"\| (.*?)(\.\.\.)?\n", said)[1]
    assert set(first_quotation.split()) <= set(text.read_text().split())
    train_command.main(words(TINY, "--dry-run --data", text))
    assert "settings  the default preset, and --" in capsys.readouterr().out


def test_the_plain_preset_has_none_of_the_shortcuts():
    settings, _ = read_options(["--config", "plain"])
    assert (settings.optimizer, settings.negatives, settings.embed_init) == ("adamw", 0, 0)


def test_only_what_code_does_enters_its_digest():
    plain = "def f(x):\n    return x + 1\n"
    assert code_digest(plain) == code_digest('def f(x):\n    "Adds."\n    return (x+1)  # one\n')
    others = [plain.replace("1", other) for other in ("1", "1.0", "'1'", "True", "None", "2")]
    assert len(set(map(code_digest, others))) == len(others)


@pytest.mark.slow
def test_a_comment_in_data_keeps_the_cached_tokens_and_an_edit_does_not(clone, cache):
    def token_files():
        clone.train("--prepare-only")
        return len(list(cache.glob("*.tokens")))

    assert token_files() == 2
    clone.edit(("HELD_OUT = 0.1\n", "HELD_OUT = 0.1  # a tenth\n"), file="data/holdout.py")
    assert token_files() == 2
    clone.edit(("a tenth\n", "a tenth\nUNUSED = 1\n"), file="data/holdout.py")
    assert token_files() == 4


def test_the_lines_that_the_exercises_quote_are_in_the_code():
    page = (ROOT / "docs/how-it-works.md").read_text("utf-8")
    exercises = page.partition("## Exercises")[2].partition("\n## ")[0]
    code = (ROOT / "model.py").read_text("utf-8") + (ROOT / "train.py").read_text("utf-8")
    quoted = re.findall(r"(?:[Cc]hange|[Dd]elete|[Aa]fter) `([^`]+)`", exercises)
    assert len(quoted) >= 4 and all(code.count(line) == 1 for line in quoted)
