"""The lines with which a run ends: yardsticks, the curve and copying."""

import json
import math
import random
import re
from collections import Counter
from itertools import compress
from pathlib import Path

import pytest
from helpers import column, prose, refusal, resume, train, words
from hypothesis import given, settings
from hypothesis import strategies as st

import eval as eval_command
import sample
import train as train_command
from analysis import copying, yardsticks
from configs.settings import Settings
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


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


def random_words(count, seed=0):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefgh", k=4)) for _ in range(count))


@given(st.integers(0, 1500), st.integers(50, 200), st.sampled_from([7, 2**18]))
@settings(max_examples=10)
def test_exactly_the_copied_passage_and_the_copied_line_are_marked(start, length, block):
    source = random_words(400)
    Path("a.txt").write_text(f"A short line\n{source}\n")
    Path("b.txt").write_text("Other.")
    corpus = prepare(Settings(data=("a.txt",), val_data=("b.txt",), vocab_size=300))
    passage = source[start : start + length].strip()
    samples = [f"xyz {passage.upper()} zyx", "A short\nA short line\nA short line too", "xyz " * 30]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("data.spelling.BLOCK", block)
        patch.setattr(copying, "SEARCHED", None)
        copies = copying.find_copies(samples, corpus)
    marked = ["".join(compress(*pair)) for pair in zip(samples, copies, strict=True)]
    is_long = len(passage.replace(" ", "")) >= 40
    assert marked == [passage.upper() if is_long else "", "A short line", ""]


def test_a_run_that_learns_its_text_by_heart_keeps_its_best_and_says_what_it_measured(capsys):
    Path("tiny.txt").write_text(random_words(200))
    run = train("tiny.txt", "run", "--steps 150")
    lines, bits = said(capsys), column(run, "val_bpb")
    assert re.findall(r"step (\d+) held-out loss", lines) == ["30", "60", "90", "120", "150"]
    assert min(bits) == bits[0] < bits[-1] - 0.5 and "estimated" not in lines
    assert "turned up after step 30" in lines and f"result {bits[0]:.2f} bits" in lines
    assert eval_command.evaluate(eval_command.Flags("run"))["val_bpb"] == bits[0]
    sample.main(words("run/last --copies --temperature 0 --max-new-tokens 90"))
    out, err = capsys.readouterr()
    assert int(re.search(r"(\d+)% of the characters", err)[1]) > 50
    assert re.findall("⟦(.*?)⟧", out)[0] in Path("tiny.txt").read_text()


def test_a_short_run_was_still_falling_and_keeps_its_yardsticks(text, capsys):
    run = train(text, "run", "--steps 10")
    before, last = column(run, "val_bpb")[-2:]
    assert f"still falling: {before:.3f} bits a byte at step 8, and {last:.3f}" in said(capsys)
    eval_command.main(words(run, "--json"))
    scores, stored = json.loads(capsys.readouterr().out), record(run)
    assert len(stored["yardsticks"]) == 2 and stored["yardsticks"].items() <= scores.items()


def test_fine_tuning_shows_the_gain_and_the_forgetting(trained, capsys):
    Path("other.txt").write_text(random_words(2000))
    train_command.main(words("--init-from", trained, "--data other.txt --steps 30 --out run"))
    figures = re.findall(r"went from ([\d.]+) to (\d+\.\d+)", said(capsys))
    (before, after), (then, now) = ([*map(float, pair)] for pair in figures)
    assert after < before and now > then + 0.5
    assert then == pytest.approx(min(column(trained, "val_bpb")), abs=0.05)
    assert after == round(min(column("run", "val_bpb")), 2)


def test_conversations_get_no_yardsticks(capsys):
    rows = [{"prompt": f"What is {n}?", "completion": f"It is {n}."} for n in range(100)]
    Path("talks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert record(train("talks.jsonl", "run", "--steps 2"))["yardsticks"] == {}
    err = capsys.readouterr().err
    assert "copying" in err and "Counting" not in err


def test_a_resume_on_other_text_names_init_from(text):
    Path("other.txt").write_text(prose(20_000, seed=1))
    run = train(text, "run", "--steps 2")
    assert "--init-from" in refusal(resume, run, "--steps 4 --data other.txt")


def test_a_lost_log_leaves_out_the_curve(text, capsys):
    run = train(text, "run", "--steps 6")
    assert "curve" in said(capsys)
    (run / "metrics.jsonl").unlink()
    resume(run)
    assert "curve" not in said(capsys)


@pytest.mark.parametrize("flags", [r"--split-on \n", ""])
def test_samples_that_are_whole_lines_of_the_text_are_copies(flags, capsys):
    Path("a.txt").write_text("".join(f"the {a} {b}\n" for a in "abcdef" for b in "uvwxyz"))
    Path("b.txt").write_text("the end")
    train("a.txt", "run", flags, "--val-data b.txt --steps 80 --context 8 --eval-every 80")
    assert int(re.search(r"(\d+)% of the characters", said(capsys))[1]) > 80
