"""Figures other than the loss, what a run shows on its way, and the examples."""

import json
import random
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, column, prose, refusal, train, words

import compare
import eval as eval_command
import nanoglu
from data.corpus import prepare
from runtime.store.folder import read_run_settings

SMALL = {"dim": 48, "layers": 2, "context": 32, "batch_size": 8, "vocab_size": 400}
SMALL |= {"device": "cpu", "precision": "fp32", "negatives": 0}


def reversals(count):
    rng = random.Random(0)
    items = ("".join(rng.choices("abcdefgh", k=5)) for _ in range(count))
    rows = (json.dumps({"prompt": word, "completion": word[::-1]}) + "\n" for word in items)
    Path("a.jsonl").write_text("".join(rows))
    return "a.jsonl"


@pytest.mark.parametrize("steps", [60, 250])
def test_val_exact_is_the_share_of_questions_that_greedy_chat_gets_right(steps, capsys):
    run = train(reversals(1500), "run", "--tokenizer chars --batch-size 16 --steps", steps)
    lm = nanoglu.load(run / "last")
    val = prepare(read_run_settings(run), lm.tokenizer).val
    asked = re.findall(r"user:\n(\w+)", lm.tokenizer.decode(val.read(0, val.count)))
    right = sum(lm.chat(word, temperature=0, max_new_tokens=7) == word[::-1] for word in asked)
    exact = column(run, "val_exact")[-1]
    assert exact == pytest.approx(right / len(asked)) and (exact > 0.9) == (steps == 250)
    capsys.readouterr()
    eval_command.main(["run/last", "--json"])
    assert json.loads(capsys.readouterr().out)["val_exact"] == exact


def test_an_answer_that_is_scored_in_pieces_counts_once():
    rows = ({"prompt": f"Say {n}", "completion": prose(300, n)} for n in range(60))
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert column(train("a.jsonl", "run", "--steps 1"), "val_exact") == [0]


class Reporting(nanoglu.Llama):
    def __init__(self, config, seed=0):
        super().__init__(config, seed)
        for number, layer in enumerate(self.layers):
            layer.mlp.figures = {"depth": torch.tensor(number + 1.0, requires_grad=True)}


def test_any_module_logs_figures_and_fit_calls_back_with_them(text):
    seen = {}
    run = nanoglu.fit(
        data=text,
        model=Reporting,
        steps=5,
        log_every=2,
        eval_every=5,
        on_step=seen.__setitem__,
        **SMALL,
    )
    assert list(seen) == [2, 4, 5] and list(seen.values()) == run.metrics
    assert column(run, "depth") == [1.5] * 3


@pytest.mark.slow
def test_a_verdict_knows_which_way_is_better_or_says_which_way_it_went(text):
    flags = SMALL | {"data": reversals(1500), "tokenizer": "chars", "lr": 0.02, "seeds": 3}
    results = nanoglu.compare(vary="steps=5,500", metric="val_exact", out="c", **flags)
    short, long = results["variants"]
    assert results["metric"] == "val_exact" and long["val_exact"] > short["val_exact"]
    assert long["verdict"] == "better with 100.00 times the tokens" and long["difference"] > 0.8
    assert "above zero is better" in (results["folder"] / "report.md").read_text()
    runs = sorted(Path("c").glob("*-seed*"))
    assert nanoglu.compare(*runs, metric="lr")["variants"][1]["verdict"].startswith("lower with")
    assert "grad_norm" in refusal(compare.main, words(*runs, "--metric nope"))


@pytest.mark.slow
def test_an_unknown_metric_is_refused_before_training_and_a_modules_figure_is_known(clone, text):
    line = "        x = x + self.drop(self.self_attn("
    clone.edit((line, '        self.figures = {"stream": x.std()}\n' + line))
    flags = TINY, "--data", text, "--steps 2 --seeds 2 --lr 0.02 --processes 1 --out c --metric"
    assert "stream, tokens_per_s" in clone.refusal("compare", *flags, "val_exact")
    assert not Path("c").exists()
    assert "| stream " in clone.run("compare", *flags, "stream").out


def test_score_gives_the_figures_of_eval(trained, capsys):
    Path("a.txt").write_text(text := prose(3000, 7), encoding="utf-8")
    eval_command.main(words(trained, "--data a.txt --json"))
    scores = json.loads(capsys.readouterr().out)
    del scores["trained_on"]
    assert nanoglu.load(trained).score(text) == scores


def test_every_score_that_a_run_shows_is_in_its_log(text, capsys):
    run = train(text, "run", "--steps 100")
    shown = re.findall(r"step (\d+) +held-out loss (\S+).*\n +\| (.{4})", capsys.readouterr().err)
    steps, losses, beginnings = zip(*shown, strict=True)
    assert steps == ("20", "40", "60", "80", "100") and len(set(beginnings)) == 1
    assert list(losses) == [f"{loss:.4f}" for loss in column(run, "val_loss")]


def test_short_documents_get_a_dozen_samples(capsys):
    Path("a.txt").write_text("\n".join(map(str, range(999))))
    train("a.txt", "run", r"--split-on \n --steps 80")
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 12 and "characters in 12 samples" in err


def example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", words(name, *arguments))
        return runpy.run_path(str(ROOT / "examples" / name))


def test_the_example_loop_trains_as_train_py_does(text):
    flags = "--steps 30 --embed-init 0"
    loss = example("loop.py", TINY, "--data", text, flags)["loss"].item()
    assert loss == pytest.approx(column(train(text, "run", flags), "train_loss")[-1], rel=1e-4)


@pytest.mark.slow
def test_the_arithmetic_example_judges_by_exact_answers():
    results = example("arithmetic.py", "2 20 2")["results"]
    assert results["metric"] == "val_exact" and len(results["variants"][1]["interval"]) == 2
