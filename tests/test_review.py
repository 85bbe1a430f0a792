"""The lines with which a run ends: yardsticks, copying and advice."""

import json
import math
import random
import re
import shlex
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from helpers import column, prose, refusal, resume, train, words
from hypothesis import given
from hypothesis import strategies as st

import eval as eval_command
import train as train_command
from analysis import advice, yardsticks
from configs.settings import Settings
from data.batches import Text, Tokens
from data.corpus import prepare


def record(run):
    return json.loads(Path(run, "run.json").read_text())


def test_the_counting_yardsticks_match_plain_python(text):
    corpus = prepare(Settings(data=(str(text),), vocab_size=400))
    size = corpus.tokenizer.size
    ids, held = (t.read(0, t.count).tolist() for t in (corpus.train, corpus.val))
    tokens, pairs = Counter(ids), Counter(zip(ids, ids[1:], strict=False))

    def after(a, b):
        row = {y: n for (x, y), n in pairs.items() if x == a}
        lower = (sum(y == b for _, y in pairs) + 1) / (len(pairs) + size)
        if not row:
            return lower
        return (max(row.get(b, 0) - 0.75, 0) + 0.75 * len(row) * lower) / sum(row.values())

    assert sum(after(ids[9], b) for b in range(size)) == pytest.approx(1)
    unigram = -sum(math.log2((tokens[b] + 1) / (len(ids) + size)) for b in held[1:])
    bigram = -sum(math.log2(after(a, b)) for a, b in zip(held, held[1:], strict=False))
    found = yardsticks.yardsticks(corpus)
    assert found["unigram_bpb"] == pytest.approx(unigram / corpus.val.scored_bytes)
    assert found["bigram_bpb"] == pytest.approx(bigram / corpus.val.scored_bytes)


def test_no_yardstick_beats_the_entropy_of_random_text():
    Path("noise.txt").write_text("".join(random.Random(0).choices("abcdefghijklmnop", k=60_000)))
    found = yardsticks.yardsticks(prepare(Settings(data=("noise.txt",), vocab_size=300)))
    assert len(found) == 2 and all(4 <= bits < 5 for bits in found.values())


IDS = st.lists(st.sampled_from([0, 1, 2, 0xD800, 0xDC00]), max_size=40)


@given(IDS, IDS.filter(len))
def test_the_longest_copy_is_found_across_blocks(sample, ids):
    def holds(run):
        return any(ids[at : at + len(run)] == run for at in range(len(ids)))

    with TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(yardsticks, "BLOCK", 4)
        np.array(ids, "<u2").tofile(path := Path(folder, "tokens"))
        found = yardsticks.longest_copy(sample, Tokens(path, 2**16, Text()))
    runs = (sample[a:b] for a in range(len(sample)) for b in range(a, len(sample) + 1))
    assert holds(found) and len(found) == max(map(len, filter(holds, runs)), default=0)


def test_a_run_that_learns_its_text_by_heart_says_so(capsys):
    rng = random.Random(0)
    Path("tiny.txt").write_text(" ".join("".join(rng.choices("abcdefgh", k=4)) for _ in range(200)))
    run = train("tiny.txt", "run", "--steps 150 --eval-every 150")
    said = " ".join(capsys.readouterr().err.split())
    assert "The sample copies" in said
    assert "More text would help most" in said and "--data tiny.txt MORE_TEXT" in said
    assert record(run)["longest_copy"]["text"] in Path("tiny.txt").read_text()


@pytest.mark.parametrize(
    ("flags", "expected", "grows"),
    [("--steps 6", advice.STEPS, "steps"), ("--steps 150 --dim 12 --layers 1", advice.SIZE, "dim")],
)
def test_the_advices_command_runs_and_the_figures_are_kept(flags, expected, grows, capsys):
    Path("long.txt").write_text(prose(200_000))
    run = train("long.txt", "run", flags)
    command = shlex.split(re.split(r"train\.py", capsys.readouterr().err.splitlines()[-1])[1])
    eval_command.main(words(run, "--json"))
    scores, stored = json.loads(capsys.readouterr().out), record(run)
    assert scores["advice"] == stored["advice"] == expected
    assert len(stored["yardsticks"]) == 2 and stored["yardsticks"].items() <= scores.items()
    train_command.main([*command, "--out", "next"])
    assert record("next")["parameters"] >= stored["parameters"]
    assert len(column("next", "step")) > len(column(run, "step")) or grows == "dim"
    assert record("next")["parameters"] > stored["parameters"] or grows == "steps"


def test_conversations_get_no_yardsticks(capsys):
    rows = [{"prompt": f"What is {n}?", "completion": f"It is {n}."} for n in range(100)]
    Path("talks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert record(train("talks.jsonl", "run", "--steps 2"))["yardsticks"] == {}
    err = capsys.readouterr().err
    assert "would help most" in err and "Counting" not in err


def test_a_resume_on_other_text_names_init_from(text):
    Path("other.txt").write_text(prose(20_000, seed=1))
    run = train(text, "run", "--steps 2")
    assert "--init-from" in refusal(resume, run, "--steps 4 --data other.txt")


def test_a_capped_text_is_told_to_raise_the_cap_and_a_lost_log_gives_no_advice(text, capsys):
    run = train(text, "run", "--steps 60 --max-bytes 1500")
    assert capsys.readouterr().err.endswith("--max-bytes 3000\n")
    (run / "metrics.jsonl").unlink()
    resume(run)
    assert "would help" not in capsys.readouterr().err


def test_a_sample_that_is_a_whole_training_document_is_a_copy(capsys):
    Path("a.txt").write_text("\n".join(f"the {a} {b}" for a in "abcdef" for b in "uvwxyz"))
    train("a.txt", "run", r"--split-on \n --steps 80 --context 8")
    assert "Of these 12, the training text has 12" in capsys.readouterr().err


def test_a_rate_that_is_too_low_is_named_and_its_command_raises_it(text, capsys):
    train(text, "run", "--steps 5 --lr 3e-4")
    said = capsys.readouterr().err
    assert "A higher learning rate" in said and said.endswith("--lr 0.02\n")


@pytest.mark.parametrize(("steps", "by_heart"), [(18, False), (40, True)])
def test_nothing_is_learnt_by_heart_before_it_is_repeated(text, steps, by_heart, capsys):
    Path("other.txt").write_text("Quite unlike: 12 + 34 = 46? " * 20)
    train(text, "run", "--val-data other.txt --steps", steps)
    said = " ".join(capsys.readouterr().err.split())
    assert "will not compare" in said and ("by heart" in said) == by_heart
