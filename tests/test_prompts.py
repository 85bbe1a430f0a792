"""What the user sees of the text, and prompts as people type them."""

import io
import random
from pathlib import Path

import pytest
import tokenizers
from helpers import TINY, assert_same_run, column, prose, refusal, resume, train, words
from hypothesis import given
from hypothesis import strategies as st

import eval as eval_command
import nanoglu
import sample
import train as train_command
from data.published import PublishedTokenizer
from runtime.generation import Sampling


def samples(run, prompt, length=6):
    lm, texts = nanoglu.load(run), [prompt] * 40
    how = Sampling(prompt, max_new_tokens=length, num_samples=40, seed=0)
    for number, text in sample.stream(lm.model, lm.tokenizer, how):
        texts[number] += text
    return texts


@pytest.mark.parametrize("flags", ["--dry-run", "--steps 1"])
def test_a_run_and_a_dry_run_show_the_column_and_the_text(flags, capsys):
    Path("a.csv").write_text("id,body\n" + "".join(f"{n},Row \x1b is {n}.\n" for n in range(99)))
    train("a.csv", "run", flags)
    said = "".join(capsys.readouterr())
    assert "column 'body' of a.csv" in said and r"| Row \x1b is " in said
    assert "no such file" in refusal(train, "b.csv", "other", flags)


@pytest.mark.parametrize("prompt", ["A heron paints the ", "A heron paints the lad", "Nobo"])
def test_a_prompt_may_end_in_a_space_or_inside_a_word(trained, prompt):
    wanted = ("A heron paints the ladder ", "A heron paints the letters ", "Nobody ")
    assert sum(text.startswith(wanted) for text in samples(trained, prompt)) >= 34


@pytest.mark.parametrize("prompt", ["A heron paints the lad", "Nobo", "A heron ", "caf"])
def test_a_healed_token_counts_as_the_first_new_one(trained, prompt):
    spellings = nanoglu.load(trained).tokenizer.pieces
    for text in samples(trained, prompt, 1):
        added = text.removeprefix(prompt).replace(" ", "▁")
        assert any(piece.endswith(added) for piece in spellings)


def test_a_prompt_begins_a_name_when_the_documents_are_names():
    rng, parts = random.Random(0), ["an", "mir", "ta", "bel", "su"]
    Path("a.txt").write_text("".join("".join(rng.choices(parts, k=3)) + "\n" for _ in range(900)))
    run = train("a.txt", "run", r"--split-on \n --tokenizer chars --steps 150")
    whole = {f"an{a}{b}" for a in parts for b in parts}
    assert sum(text in whole for text in samples(run, "an", 12)) >= 34


def test_a_model_of_one_long_text_writes_text_without_a_prompt(text):
    texts = samples(train(text, "run", "--steps 25"), "", 2)
    assert (
        sum(text.replace("\n", " ").isprintable() and "\ufffd" not in text for text in texts) > 35
    )


def test_interactive_answers_each_line_and_stop_understands_newlines(trained, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("A heron\nNobody"))
    sample.main(words(trained, r"--interactive --stop \n --seed 1"))
    lm = nanoglu.load(trained)
    expected = [lm.generate(prompt, stop="\n", seed=1) for prompt in ("A heron", "Nobody")]
    assert capsys.readouterr().out.splitlines() == expected


@given(st.lists(st.integers(0, 257), max_size=9))
def test_no_bytes_stop_a_llama_2_tokenizer_from_decoding_what_follows(noise):
    vocab = {f"<0x{n:02X}>": n for n in range(256)} | {"a": 256, "▁": 257}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    d = tokenizers.decoders
    inner.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1)])
    tokenizer = PublishedTokenizer({"tokenizer.json": inner.to_str().encode()}, 0, 0)
    assert tokenizer.decode([*"é".encode(), *noise, 256, 257, *"木".encode()]).endswith("a 木")


def test_a_run_can_take_anothers_tokenizer(trained):
    Path("b.txt").write_text(prose(9000, 3).upper(), encoding="utf-8")
    run = train("b.txt", "run", "--steps 1 --tokenizer", trained)
    assert (run / "best/tokenizer.json").read_bytes() == (
        trained / "best/tokenizer.json"
    ).read_bytes()
    assert "bpe, chars, a file" in refusal(train, "b.txt", "other", "--tokenizer char")


def test_runs_inside_the_data_are_no_part_of_it(cache):
    Path("a.txt").write_text(prose(9000), encoding="utf-8")
    flags = "--data . --warmup 0 --decay 0 --eval-every 2"
    train_command.main(words(TINY, flags, "--steps 2"))
    resume("runs/swiglu-1", "--steps 4")
    eval_command.main(["runs/swiglu-1"])
    assert_same_run("runs/swiglu-1", train("a.txt", "whole", flags, "--steps 4"))
    assert column("whole", "step") == [1, 2, 3, 4]


def test_a_prompt_begins_a_line():
    numbers = random.Random(0).choices(range(30), k=4000)
    Path("a.txt").write_text("".join(f"{n}+1={n + 1}\n" for n in numbers))
    lm = nanoglu.load(train("a.txt", "run", "--tokenizer chars --steps 200 --batch-size 16"))
    answers = lm.generate([f"{n}+1=" for n in range(9)], 4, temperature=0, stop="\n")
    assert answers == [f"{n}+1={n + 1}" for n in range(9)]
