"""The held-out figure is never of text that the model, or a model before it, has trained on."""

import json
import random
import re
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, assert_same_run, refusal, resume, train, words
from hypothesis import given, settings
from hypothesis import strategies as st

import eval as eval_command
import train as train_command
from configs.settings import Settings
from data import overlap
from data.corpus import prepare
from runtime.store.checkpoint import Checkpoint
from runtime.store.lineage import corpus_of


def story(paragraphs, seed=0):
    rng = random.Random(seed)

    def sentence():
        some = ("".join(rng.choices("abcdeéfghikжlmnop", k=rng.randint(2, 7))) for _ in range(9))
        return f"Alice said, '{' '.join(some)}.'"

    return "".join(f"{sentence()} {sentence()} {sentence()}\n" for _ in range(paragraphs))


EDITIONS = {
    "the same": str,
    "other quotes": lambda text: text.replace("'", "’"),
    "spaces at the ends": lambda text: text.replace("\n", " \r\n"),
    "capitals": str.upper,
    "wrapped": lambda text: textwrap.fill(text, 61),
    "another heroine": lambda text: text.replace("Alice", "Dorothy"),
}


def seen_share(held, trained):
    """The share of a text's letters, 40 at a time, that another has too. It is plain Python."""
    held, trained = ("".join(filter(str.isalnum, text.lower())) for text in (held, trained))
    windows = {trained[at : at + 40] for at in range(len(trained))}
    assert len(held) > 100
    return np.mean([held[at : at + 40] in windows for at in range(len(held) - 39)])


def texts(run):
    corpus = corpus_of(Checkpoint.open(run))
    return [corpus.tokenizer.decode(t.read(0, t.count)) for t in (corpus.train, corpus.val)]


def save(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, "utf-8")
    return name


def tune(parent, out, *flags):
    train_command.main(words("--steps 1 --batch-size 2 --init-from", parent, "--out", out, *flags))
    return out


@pytest.mark.parametrize("edition", EDITIONS)
def test_another_edition_of_the_training_text_is_not_scored(edition):
    book, fresh = story(100), story(20, 1)
    save("a.txt", book), save("b.txt", EDITIONS[edition](book[3000:9000]) + "\n" + fresh)
    corpus = prepare(Settings(data=("a.txt",), val_data=("b.txt",), vocab_size=300))
    held = corpus.tokenizer.decode(corpus.val.read(0, corpus.val.count))
    assert seen_share(held, book) < 0.02 and seen_share(fresh, held) > 0.9


@given(st.integers(0, 99), st.sampled_from([30, 300, 2**16]), st.integers(500, 5000))
@settings(max_examples=12)
def test_a_sketch_of_any_density_leaves_out_what_its_text_has(seed, most, block):
    book, fresh = story(150, seed).encode(), story(60, seed + 100).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "MOST", most)
        _, sketch = overlap.scan(book[at : at + block] for at in range(0, len(book), block))
        assert len(sketch.windows) <= most
        assert sketch.digest == overlap.scan([book])[1].digest
        part = b"".join(book.splitlines(True)[20:80])
        left = overlap.unseen(b"\xff" + part + b"\xff" + fresh, sketch)
        assert seen_share(left.decode(errors="ignore"), book.decode()) < 0.01
        assert overlap.unseen(b"\xff" + fresh, sketch) == b"\xff" + fresh


@pytest.mark.parametrize("edition", ["the same", "wrapped"])
def test_nothing_that_a_moved_parent_or_its_parent_trained_on_is_scored(edition, cache):
    book = story(400)
    first = train(save("a.txt", book), "first", "--steps 1 --val-bytes 3000")
    second = tune(first, "second", "--data", save("b.txt", story(99, 1)))
    trained = texts(first)[0] + texts(second)[0]
    shutil.move("second/best", "moved")
    for folder in first, second, cache:
        shutil.rmtree(folder)
    save("a.txt", EDITIONS[edition](book + story(99, 1) + story(200, 2)))
    third = tune("moved", "third", "--data a.txt --warmup 0 --decay 0 --eval-every 1")
    assert seen_share(texts(third)[1], trained) < 0.02
    shutil.copytree(third, "twin")
    resume(third, "--steps 2")
    shutil.rmtree(cache)  # The same text is held out again, although its checkpoints know more.
    resume("twin", "--steps 2")
    assert_same_run(third, "twin")


def test_a_parent_that_has_trained_on_everything_asks_for_val_data():
    save("val.txt", story(9, 1))
    train(save("a.txt", story(200)), "first", "--steps 1 --val-data val.txt")
    shutil.copy("a.txt", "b.txt")
    assert "give --val-data" in refusal(tune, "first", "second", "--data b.txt")
    assert not Path("second").exists()


@pytest.mark.parametrize("release", ["1-5d23453", "1-d6c28ad"])
def test_nor_is_what_a_run_of_an_earlier_release_trained_on(release, cache):
    shutil.copytree(ROOT / "tests/formats" / release, ".", dirs_exist_ok=True)
    Path("cache").rename(cache)
    trained = texts("run")[0]
    save("val.txt", trained[500:1500] + "\n" + story(5))
    tune("run", "next", "--data", save("more.txt", story(50, 1)), "--val-data val.txt")
    assert seen_share(texts("next")[1], trained) < 0.02


def test_a_val_bin_that_is_a_slice_of_train_bin_is_not_scored(capsys):
    tokenizer = Checkpoint.open(train(save("a.txt", story(200)), "first", "--steps 1")).tokenizer
    ids, fresh = (tokenizer.encode(story(count, seed)) for count, seed in [(200, 1), (9, 2)])
    np.array(ids, "<u2").tofile("train.bin")
    for name, held in ("slice", ids[900:3000]), ("mixed", ids[900:3000] + fresh):
        np.array(held, "<u2").tofile(f"{name}.bin")
        flags = f"--steps 1 --tokenizer first --val-data {name}.bin"
        trained, scored = texts(train("train.bin", name, flags))
        assert seen_share(scored, trained) < 0.02
    assert "is a copy" in capsys.readouterr().err
    assert seen_share(tokenizer.decode(fresh), scored) > 0.9


def test_a_folders_test_split_is_not_trained_on_and_eval_says_what_was(capsys):
    for seed, name in enumerate(["train", "valid", "test"]):
        rows = (json.dumps({"text": line}) for line in story(99, seed).splitlines())
        save(f"splits/{name}.jsonl", "\n".join(rows))
    train("splits", "run", "--steps 1")
    assert "left out test.jsonl, valid.jsonl: a test" in capsys.readouterr().err

    def trained_on(*names):
        return eval_command.evaluate(eval_command.Flags("run", data=names))["trained_on"]

    assert trained_on("splits/test.jsonl") == 0
    assert trained_on("splits/train.jsonl") == pytest.approx(0.9, abs=0.1)
    assert trained_on("splits") == pytest.approx(0.3, abs=0.05)
    assert re.search(r"has trained on about \d+% of this text", capsys.readouterr().err)


def test_rows_from_one_template_are_told_apart_as_wholes():
    rows = [f"The reading of the gauge at the northern weir was {n}.\n" for n in range(500)]
    corpus = prepare(Settings(data=(save("a.txt", "".join(rows)),), split_on="\n", vocab_size=300))
    assert 30 < corpus.val.text.documents < 70 and not corpus.notes


def test_a_few_rows_that_repeat_are_said_to_leave_one_unlearnt(capsys):
    rows = [{"prompt": f"Who is {n % 6}?", "completion": f"It is {n % 6}."} for n in range(600)]
    train(save("a.jsonl", "\n".join(map(json.dumps, rows))), "run", "--steps 1")
    said = capsys.readouterr().err
    assert "6 distinct documents, and holding out 1" in said and "by-position" in said
