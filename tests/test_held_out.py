"""The held-out figure is of text that the model never trained on, and defaults do no harm."""

import json
import random
import shutil
import string
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from helpers import TINY, column, prose, refusal, resume, train, words
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import compare
import eval as eval_command
import train as train_command
from common.urls import hide_secrets
from configs.settings import Settings
from data.readers.sources import Reader
from data.splitting import read_and_split
from runtime.store.folder import read_run_settings
from runtime.store.options import read_options


def lines(count, seed=0):
    """Each is unlike any other."""
    rng = random.Random(seed)
    return [rng.randbytes(rng.randrange(10, 40)).hex(" ", 3) + "\n" for _ in range(count)]


def parts(*documents, held=(), **flags):
    """The training text, the held-out text and the notes."""
    with TemporaryDirectory() as name:
        folder, chosen = Path(name), Settings(split_on="|", **flags)
        (folder / "a.txt").write_text("|".join(documents), "utf-8")
        (folder / "b.txt").write_text("|".join(held), "utf-8")
        sources = [folder / "a.txt"], [folder / "b.txt"] * bool(held)
        notes = read_and_split(*sources, chosen, Reader(chosen), folder)["notes"]
        texts = (
            (folder / part).read_bytes().replace(b"\xff", b"\n\n").decode()
            for part in ("train", "val")
        )
        return *texts, " ".join(notes)


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([1, 7, 100, 1500]), st.sampled_from([3000, 200_000]))
def test_more_text_or_another_order_never_holds_out_what_was_trained(seed, each, cap):
    rows = lines(3000, seed)
    documents = ["".join(rows[at : at + each]) for at in range(0, 3000, each)]
    first = documents[: len(documents) // 2]
    trained, held, _ = parts(*first, val_bytes=cap)
    assert sorted("".join((trained + held).split())) == sorted("".join("".join(first).split()))
    assert 0 < len(held.replace("\n", "")) <= min(cap, 0.3 * len(trained))
    random.Random(seed).shuffle(documents)
    later = parts(*documents, val_bytes=cap)[1]
    assert not set(later.splitlines()) & set(trained.splitlines()) - {""}


@pytest.mark.parametrize("seed", range(5))
def test_a_file_that_grows_keeps_its_trained_lines(seed):
    rows = lines(3000, seed)
    trained = parts("".join(rows[:2000]))[0]
    assert not set(parts("".join(rows))[1].splitlines()) & set(trained.splitlines()) - {""}


def test_a_book_does_not_hold_out_its_licence():
    story, licence = lines(3000), [line.upper() for line in lines(300, 1)]
    held = parts("".join(story + licence))[1].splitlines(keepends=True)
    assert 150 < len(held) < 550 and len(set(held) & set(story)) > 0.7 * len(held)


def test_ordered_rows_give_both_parts_every_class_and_the_model_no_order():
    rows = [f"{a}+{b}={a + b}" for a in range(50) for b in range(50)]
    trained, held = (part.split() for part in parts(*rows)[:2])
    for part in trained, held:
        assert {row.partition("=")[0][-1] for row in part} == set(string.digits)
    assert sorted(trained + held) == sorted(rows) and 200 < len(held) < 300
    following = set(zip(rows, rows[1:], strict=False))
    assert len(following & set(zip(trained, trained[1:], strict=False))) < 10


@pytest.mark.parametrize("joined", [False, True])
def test_text_given_three_times_is_never_on_both_sides(joined):
    rows = lines(2000)
    trained, held, _ = parts("".join(rows * 3)) if joined else parts(*rows * 3)
    assert held.split() and not set(held.splitlines()) & set(trained.splitlines()) - {""}


def test_what_val_data_shares_with_the_training_text_is_not_scored():
    old, new = lines(1000), lines(90, 1)
    given = "short", "".join(new[:40] + old[500:530] + new[40:]), "fresh"
    _, held, notes = parts("short", "".join(old), held=given)
    kept = set(held.splitlines(keepends=True))
    assert not kept & {"short\n", *old} and len(kept & set(new)) >= 88 and "fresh" in held
    assert float(notes.partition("%")[0]) == pytest.approx(25, abs=4) and "not scored" in notes


def test_val_data_that_is_a_copy_gives_way_to_a_split():
    book = "".join(lines(1000))
    assert parts(book, held=[book])[:2] == parts(book)[:2]
    assert "is a copy" in parts(book, held=[book])[2]


def test_the_shakespeare_preset_and_a_stored_run_keep_the_last_tenth(trained):
    assert read_options(["--config", "shakespeare"])[0].hold_out == "by-position"
    config = Path(shutil.copytree(trained, "run"), "config.toml")
    config.write_text(config.read_text().replace('hold_out = "by-content"\n', ""))
    assert read_options(["--config", str(config)])[0].hold_out == "by-position"
    assert read_options(["--init-from", "run"])[0].hold_out == "by-position"
    assert read_options(["--config", shutil.copy(config, "mine.toml")])[0].hold_out == "by-content"


@pytest.mark.slow
def test_a_length_that_was_not_typed_is_about_four_epochs(text):
    def epochs(run):
        record = json.loads(Path(run, "run.json").read_text())
        return read_run_settings(Path(run)).tokens / record["epoch_tokens"]

    flags = "--max-bytes 3000 --layers 1"
    assert 4 <= epochs(train(text, "new", flags)) < 4.4
    assert epochs(train(text, "typed", flags, "--steps 40")) > 6
    train_command.main(words("--init-from new --out tuned --max-bytes 3000 --data", text))
    assert 4 <= epochs("tuned") < 4.8
    compare.main(
        words(
            TINY, flags, "--ffn glu relu --lr 0.01 --seeds 1 --processes 1 --out out --data", text
        )
    )
    assert 4 <= epochs("out/relu-seed0") < 4.4
    resume("new", "--steps 50")
    assert column("new", "step")[-1] == 50


def test_a_context_that_was_not_typed_holds_the_conversations():
    rows = ({"prompt": "".join(lines(5, n)), "completion": "Yes."} for n in range(40))
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--data a.jsonl --steps 1 --dim 24 --layers 1 --batch-size 2 --tokenizer chars --out"
    train_command.main(words(flags, "fitted"))
    train_command.main(words(flags, "typed --context 128"))
    assert read_run_settings(Path("fitted")).context > 300
    assert read_run_settings(Path("typed")).context == 128


def test_fine_tuning_hands_back_nothing_worse_than_it_was_given(trained, text, capsys):
    train_command.main(
        words("--init-from", trained, "--data", text, "--steps 3 --lr 0.3 --out run")
    )
    said = " ".join(capsys.readouterr().err.split())
    assert "never beat the weights that it began with" in said
    before, after = (load_file(Path(run, "best/model.safetensors")) for run in (trained, "run"))
    torch.testing.assert_close(before, after, rtol=0, atol=0)


def test_repeated_data_flags_add_up():
    chosen, _ = read_options(
        words("--data a --steps 3 --data=b --val-data c --data d e --val-data f")
    )
    assert [Path(name).name for name in chosen.data + chosen.val_data] == list("abdecf")


@pytest.mark.parametrize(
    "flags", [["--init-from", ""], ["--config="], ["--data", "a", ""], ["--data"]]
)
def test_an_empty_value_is_refused(flags):
    assert f"{flags[0].rstrip('=')} cannot be empty" in refusal(train_command.main, flags)


@pytest.mark.parametrize(
    "url",
    ["https://s3cret@a.org/b", "https://me:s3@cret@a.org/b", "https://a.org/b?v=1&rlkey=s3cret"]
    + ["https://a.org/b?s3cret", "https://a.org/b?s3cret==", "https://a.org/b#id=s3cret"],
)
def test_a_urls_user_and_query_values_are_hidden(url):
    hidden = hide_secrets(url)
    assert "cret" not in hidden and "a.org/b" in hidden and hide_secrets(hidden) == hidden
    assert hidden != hide_secrets(url.replace("s3", "s4"))


def test_the_cache_notices_an_edit_to_the_code_in_data(clone):
    assert "vocabulary 400" in clone.train("--steps 1").err
    clone.edit(("max(vocab_size, ", "max(vocab_size - 50, "), file="data/tokenizer.py")
    assert "vocabulary 350" in clone.train("--steps 1").err


def test_transformers_scores_a_short_document_as_we_do_unaided():
    Path("a.txt").write_text(prose(20_000), "utf-8")
    Path("one.txt").write_text(sentence := "Nobody counts his boat at dawn.")
    best = train("a.txt", "run", r"--split-on \n --steps 20") / "best"
    ids = AutoTokenizer.from_pretrained(best)(sentence, return_tensors="pt").input_ids
    theirs = AutoModelForCausalLM.from_pretrained(best)(ids, labels=ids).loss.item()
    ours = eval_command.evaluate(eval_command.Flags("run", data=("one.txt",)))["val_loss"]
    assert theirs == pytest.approx(ours, rel=1e-4)


def test_a_bad_line_in_the_log_blocks_no_resume(text, capsys):
    log = train(text, "run", "--steps 4") / "metrics.jsonl"
    log.write_text(log.read_text().replace('{"step": 2', "oops"))
    resume("run", "--steps 5")
    assert column("run", "step") == [1, 3, 4, 5] and "line 2" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(6))
def test_a_few_documents_that_repeat_are_never_on_both_sides(seed):
    trained, held, _ = parts(*lines(8, seed) * 30)
    assert held.split() and not set(held.splitlines()) & set(trained.splitlines()) - {""}


def test_a_text_on_one_line_keeps_its_split_when_more_goes_in_front():
    rows = [line.replace("\n", ". ") for line in lines(3000)]
    trained = set(parts("".join(rows[20:]))[0].split(". "))
    held = set(parts("".join(rows))[1].split(". "))
    assert len(held) > 150 and len(held & trained) < 40


def test_a_passage_is_never_joined_to_another_document():
    documents = ["".join(lines(900, seed)).replace(" ", mark) for seed, mark in enumerate("-+/")]
    held = parts(*documents)[1].split("\n\n")  # Each document's passages follow a boundary.
    assert [len(set(part) & set("-+/")) for part in held[1:]] == [1, 1, 1]


def test_fine_tuning_on_the_same_text_keeps_the_val_data(text):
    Path("val.txt").write_text("".join(lines(30)))
    train(text, "run", "--steps 1 --val-data val.txt")
    assert read_options(words("--init-from run --data", text))[0].val_data[0].endswith("val.txt")
    assert not read_options(words("--init-from run --data other.txt"))[0].val_data
