"""compare.py as the referee of an edit: --against, and results that belong to their code."""

import json
import re
import shutil
import sysconfig
from pathlib import Path

import pytest
from helpers import TINY, column, copy_project, prose, resume, train, words

import compare
from runtime.store import provenance

pytestmark = [pytest.mark.skipif(not shutil.which("git"), reason="needs git")]
OPTIMIZER = "runtime/optimizer.py"
SCHEDULE = "return min(rising, 1.0, falling)"


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


@pytest.mark.slow
def test_against_head_judges_an_edit_and_reuses_the_baseline_for_the_next(clone):
    clone.commit()
    clone.edit(("# GPT-2's", "# Only a comment has changed."))
    assert "nothing to compare" in clone.refusal("compare", "--against HEAD")
    assert "git says" in clone.refusal("compare", "--against nowhere")
    clone.git("add", ".")
    clone.edit((SCHEDULE, SCHEDULE + " * 0.01"), file=OPTIMIZER)
    before = clone.git("status", "--porcelain"), (clone.root / ".git/index").read_bytes()
    out = clone.compare("--against HEAD --seeds 3 --steps 8 --out first").out
    assert (clone.root / ".git/index").read_bytes() == before[1]
    assert clone.git("status", "--porcelain") == before[0]
    head, edited = results("first")["variants"]
    assert (head["name"], edited["verdict"]) == ("HEAD", "worse")
    firsts = [column(Path("first", v["runs"][2]), "train_loss")[0] for v in (head, edited)]
    assert firsts[0] == firsts[1]  # the same weights and batch
    assert f"+    {SCHEDULE} * 0.01" in out and "Only a comment" not in out
    assert f"a step takes {edited['step_time']:.2f} times as long as in HEAD" in out
    record = json.loads(Path("first", edited["runs"][0], "run.json").read_text())
    assert record["commit"] == clone.git("rev-parse", "HEAD").strip()

    clone.edit((" * 0.01", " * 0.02"), file=OPTIMIZER)
    done = clone.compare("--against HEAD --seeds 3 --steps 8 --out second")
    assert "Reused 3 of 6 runs" in done.out and "baseline-seed" not in done.err
    assert results("second")["variants"][0]["val_loss"] == head["val_loss"]


@pytest.mark.slow
def test_against_a_folder_takes_each_sides_own_defaults_with_lrs_and_across(clone):
    other = copy_project("other")
    clone.edit(("lr = 0.02 * narrow", "lr = 0.005 * narrow"), file=OPTIMIZER)
    clone.edit(("norm_eps: float = 1e-5", "norm_eps: float = 1e-5\n    extra: int = 0"))
    flags = "--layers 1 --seeds 1 --extra 1 --across steps=2,3 --out out --against", other
    done = clone.run("compare", clone.small, *flags)
    theirs, ours = results("out/steps=3")["variants"]
    assert min(map(float, theirs["trials"])) > min(map(float, ours["trials"]))  # where it began
    assert "trains without --extra" in done.err and done.out.count("Timed in turns") == 2
    clone.compare("--lrs 1e-7 0.01 --out tuned --against", other)
    assert [v["lr"] for v in results("tuned")["variants"]] == [0.01, 0.01]


@pytest.mark.slow
def test_an_edit_that_does_nothing_or_touches_the_scoring_gets_a_warning(clone):
    clone.commit()
    clone.edit(("batch_size = 32", "batch_size = 8"), file="configs/compare.toml")
    clone.edit(("min(2048, ", "min(1024 * 2, "), file="runtime/evaluation.py")
    out = clone.compare("--against HEAD").out
    assert all(
        said in out for said in ("took no effect", "scores itself", "whatever the diff says")
    )


@pytest.mark.slow
@pytest.mark.parametrize("heading", ["Did it help?", "An edit to the optimizer"])
def test_the_pages_edits_get_a_verdict_from_one_command(clone, heading):
    clone.commit()
    head, edited = clone.follow(heading)
    assert head["val_loss"] != edited["val_loss"]


@pytest.mark.parametrize(
    "loading",
    [
        pytest.param("from analysis import mine", marks=pytest.mark.slow),
        "import importlib\nmine = importlib.import_module('analysis.' + 'mine')",
    ],
)
@pytest.mark.slow
def test_changed_code_never_reuses_or_pools_runs_and_a_resume_says_so(clone, loading):
    def folders():
        return set(Path("runs").glob("compare-*"))

    (clone.root / "analysis/mine.py").write_text("SCALE = 1.0\n")
    clone.edit(
        ("import torch\n", f"{loading}\nimport torch\n"),
        ("eps) * self.weight", "eps) * self.weight * mine.SCALE"),
    )
    clone.compare("--ffn swiglu gelu")
    (first,) = folders()
    (clone.root / "analysis/mine.py").write_text("SCALE = 1.0  # a comment\n")
    assert "Reused 2 of 2 runs" in clone.compare("--ffn swiglu gelu").out
    (clone.root / "analysis/mine.py").write_text("SCALE = 2.0\n")
    assert "Reused" not in clone.compare("--ffn swiglu gelu --seeds 2").out
    (second,) = folders() - {first}
    flags = clone.small, "--steps 3 --layers 1 --ffn swiglu gelu --lr 0.02 --out", second
    clone.edit(("share * loss ", "share * loss.square() "), file="train.py")
    assert "was another" in clone.refusal("compare", *flags)
    assert (
        "differ in: the code"
        in clone.run("compare", first / "gelu-seed0", second / "gelu-seed0").out
    )
    said = clone.run("train", "--steps 4 --resume", second / "gelu-seed0").err
    assert "the code that trains has changed since step 3" in said


@pytest.mark.slow
def test_a_starting_model_that_has_trained_further_is_another_comparison(text, capsys):
    base = train(text, "base", "--steps 2")
    flags = words("--init-from base --steps 2 --seeds 1 --batch-size 2 --vary lr=0.001,0.002")
    flags += words("--processes 1")
    compare.main([*flags, "--data", str(text)])
    resume(base, "--steps 9")
    compare.main([*flags, "--data", str(text)])
    assert len(list(Path("runs").iterdir())) == 2 and "Reused" not in capsys.readouterr().out


@pytest.mark.slow
def test_with_across_a_changed_text_gets_its_own_folder():
    flags = words(TINY, "--layers 1 --ffn swiglu gelu --seeds 1 --across steps=1,2 --data a.txt")
    flags += words("--lr 0.02 --processes 1")
    for seed in 1, 2, 2:
        Path("a.txt").write_text(prose(5000, seed), encoding="utf-8")
        compare.main(flags)
    assert len(list(Path("runs").iterdir())) == 2


GEMMA = (
    ("nn.Parameter(torch.ones(size", "nn.Parameter(torch.zeros(size"),
    ("eps) * self.weight", "eps) * (1 + self.weight)"),
)
DOWN = "        self.down_proj = Linear(config.width, down_proj=config.dim)\n"


@pytest.mark.slow
def test_the_same_norm_in_gemmas_words_trains_alike(clone):
    clone.train("--steps 10 --embed-init 4.5 --out plain")
    clone.edit(*GEMMA)
    clone.train("--steps 10 --embed-init 4.5 --out run")
    assert column("run", "train_loss") == pytest.approx(column("plain", "train_loss"), abs=1e-4)


@pytest.mark.parametrize(
    "edit",
    [
        DOWN + "        nn.init.normal_(self.down_proj.weight, std=0.05)\n",
        "        self.down_proj = nn.Linear(config.width, config.dim, bias=False)\n",
    ],
    ids=["nn.init", "nn.Linear"],
)
@pytest.mark.slow
def test_a_constructors_own_start_is_obeyed_and_reported(clone, edit):
    clone.train("--steps 1 --out plain")
    clone.edit((DOWN, edit))
    clone.train("--steps 1 --out run")
    said = clone.run("compare", "plain run").out
    assert re.search(
        r"starts from other weights: mlp.down_proj has RMS 0.0(5|49)\d*, not 0\.", said
    )


@pytest.mark.slow
def test_against_keeps_a_configs_negatives_and_fitted_vocabulary(clone):
    clone.commit()
    clone.edit((SCHEDULE, SCHEDULE + " * 0.5"), file=OPTIMIZER)
    flags = "--config default --steps 2 --seeds 1 --lr 0.02 --max-bytes 30000 --dim 24 --context 16"
    clone.run("compare", flags, "--against HEAD --out out")
    for variant in results("out")["variants"]:
        config = Path("out", variant["runs"][0], "config.toml").read_text()
        assert "negatives = 256" in config and "fit_vocab = true" in config


def test_libraries_on_the_pythonpath_are_not_taken_for_our_code(monkeypatch):
    ours = provenance.training_sources.__wrapped__()
    monkeypatch.setenv("PYTHONPATH", sysconfig.get_path("purelib"))
    assert provenance.training_sources.__wrapped__() == ours and "runtime/optimizer.py" in ours
    assert "compare.py" not in ours
