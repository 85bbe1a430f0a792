"""A verdict is about the edit alone, and a run is reused only where it is the same run."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, column, random_model, refusal, resume, words
from test_compare import run
from test_python import SMALL
from test_statistics import cell, gaps

import compare
import nanoglu
import train as train_command
from analysis.comparing import tuning
from analysis.comparing.judge import Judgement
from analysis.comparing.live import is_as_in_files
from benchmarks import calibration
from configs.settings import Settings
from runtime.optimizer import make_optimizer
from runtime.store.folder import read_run_settings

QUICK = SMALL | {"steps": 3, "layers": 1, "seeds": 1, "lr": 0.02}


def results(folder="out"):
    return json.loads(Path(folder, "results.json").read_text())


class Stacked(torch.nn.Module):
    def __init__(self, ffn):
        super().__init__()
        self.first = torch.nn.Parameter(ffn.gate_up_proj.weight.detach().unflatten(0, (2, -1)))
        self.second = torch.nn.Parameter(ffn.down_proj.weight.detach().T.contiguous())

    def forward(self, x):
        return (F.silu(x @ self.first[0].T) * (x @ self.first[1].T)) @ self.second


class Bare(nanoglu.Llama):
    def __init__(self, config, seed=0):
        super().__init__(config, seed)
        for layer in self.layers:
            layer.mlp = Stacked(layer.mlp)


def test_matrices_train_alike_however_they_are_held(text):
    flags = SMALL | {"data": text, "steps": 6}
    plain, bare = (nanoglu.fit(model=model, **flags) for model in (nanoglu.Llama, Bare))
    assert column(bare, "train_loss") == pytest.approx(column(plain, "train_loss"), abs=1e-4)


def test_a_table_and_a_kernel_in_a_block_stay_with_adamw():
    model = random_model()
    model.layers[0].table, model.layers[0].conv = (
        torch.nn.Embedding(9, 96),
        torch.nn.Conv1d(9, 9, 4),
    )
    assert len(make_optimizer(model, Settings()).parts) == 2 * 4


def test_a_run_that_began_with_its_bare_matrices_under_adamw_goes_on_so(text, monkeypatch):
    def linear_only(model):
        return {
            m.weight: [*m.parts.values()] for m in model.layers.modules() if hasattr(m, "parts")
        }

    flags = SMALL | {"data": text, "model": Bare, "warmup": 0, "decay": 0}
    with monkeypatch.context() as patch:
        patch.setattr("runtime.optimizer.block_matrices", linear_only)
        whole, begun = nanoglu.fit(steps=6, **flags), nanoglu.fit(steps=2, **flags)
    for steps in 4, 6:
        nanoglu.fit(resume=begun, model=Bare, steps=steps)
    assert column(begun, "train_loss") == column(whole, "train_loss")


def test_a_run_names_the_optimizer_that_it_has(text, monkeypatch, capsys):
    monkeypatch.setattr("train.make_optimizer", lambda m, _: torch.optim.NAdam(m.parameters()))
    found = run(text, "--ffn swiglu gelu --seeds 1 --tuned")
    assert {(v["optimizer"], v["lr"]) for v in found["variants"]} == {("NAdam", 0.002)}
    assert "does not follow --lr" in found["notes"][0] and "muon" not in capsys.readouterr().out
    train_command.main(words("--config out/gelu-seed0/config.toml"))
    assert "NAdam at 0.002" in capsys.readouterr().err


@pytest.mark.slow
def test_another_optimizer_or_batch_gets_its_own_search_and_another_ffn_does_not(text):
    flags = "--ffn swiglu gelu --vary optimizer=muon,adamw batch-size=8,4 --seeds 1 --tuned"
    variants = {v["name"]: v for v in run(text, flags)["variants"]}
    untuned = [name for name, variant in variants.items() if not variant["trials"]]
    assert untuned == ["gelu optimizer=muon batch_size=8"]
    for variant in variants.values():
        losses = {float(lr): loss or math.inf for lr, loss in variant["trials"].items()}
        assert not losses or losses[variant["lr"]] < min(losses.values()) + tuning.NOISE


@pytest.mark.slow
def test_an_optimizer_put_into_train_py_is_tuned_on_its_own(clone):
    clone.commit()
    calibration.apply(calibration.EDITS["NAdam for Muon"], clone.root)
    clone.run("compare", clone.small, "--steps 9 --layers 1 --seeds 1 --against HEAD --out out")
    head, edited = results()["variants"]
    assert (head["optimizer"], edited["optimizer"]) == ("muon", "NAdam") and edited["trials"]


def test_noise_does_not_give_two_variants_different_rates():
    assert tuning.best_unless_tied({0.04: 3.004, 0.08: 3.0}, 0.04) == 0.04
    assert tuning.best_unless_tied({0.04: 3.04, 0.08: 3.0}, 0.04) == 0.08


class Wide(nanoglu.Llama):
    def initialize(self, seed):
        super().initialize(seed)
        self.embed_tokens.weight.detach().mul_(5)


class Looped(nanoglu.Llama):
    def __init__(self, config, seed=0):
        super().__init__(config, seed)
        self.layers[0].mlp.register_forward_hook(lambda ffn, x, y: ffn.forward(x[0] + y))


@pytest.mark.parametrize(("model", "embed_init"), [(Wide, 0), (Bare, 4.5)])
def test_only_an_edit_of_what_a_shortcut_writes_turns_it_off_for_both(text, model, embed_init):
    found = nanoglu.compare(model=[nanoglu.Llama, model], data=text, **QUICK)
    assert [variant["name"] for variant in found["variants"]] == ["Llama", model.__name__]
    for variant in found["variants"]:
        assert read_run_settings(found["folder"] / variant["runs"][0]).embed_init == embed_init
    assert any("without that shortcut" in note for note in found["notes"]) == (model is Wide)
    named = "it has no mlp.down_proj, which starts at zero" in " ".join(found["warnings"])
    assert named == (model is Bare)


@pytest.mark.slow
def test_a_verdict_says_what_more_a_variant_has_spent(text):
    flags = QUICK | {"data": text, "seeds": 2}
    more = nanoglu.compare(batch_size=[8, 16], **{n: flags[n] for n in flags if n != "batch_size"})
    assert more["variants"][1]["verdict"].endswith("with 2.00 times the tokens")
    looped = nanoglu.compare(model=[nanoglu.Llama, Looped], **flags)["variants"]
    # A token's forward pass: the FFN, attention's projections, its scores, and the output layer.
    ffn, others = 2 * 3 * 48 * 128, 2 * 48 * (48 + 32 + 48) + 4 * 48 * 32 + 2 * 48 * 400
    assert looped[0]["parameters"] == looped[1]["parameters"]
    assert looped[1]["verdict"].endswith(f"with {1 + ffn / (ffn + others):.2f} times the compute")


def test_python_reuses_only_runs_of_code_that_is_in_files(text, monkeypatch):
    losses = []
    for activation in F.relu, torch.tanh:
        monkeypatch.setitem(nanoglu.FFNS, "mine", nanoglu.Variant(activation, True))
        found = nanoglu.compare(vary={"ffn": ["swiglu", "mine"]}, data=text, **QUICK)
        losses.append(found["variants"][1]["val_loss"])
    assert losses[0] != losses[1] and "Reused 1 of 2 runs" in found["notes"][-1]
    with pytest.raises(nanoglu.UserError, match="processes=1"):
        nanoglu.compare(ffn=["swiglu", "mine"], data=text, processes=2, **QUICK)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.RMSNorm.forward", lambda self, x: x),
        ("model.attend", lambda q, k, v: q),
        ("model.Llama.train", lambda self, mode=True: self),
        ("train.schedule", lambda step, plan: 1.0),
        ("runtime.optimizer.POLYNOMIALS", ()),
        ("model.FFNS", {"swiglu": nanoglu.Variant(F.mish, True, "silu")}),
    ],
)
def test_whatever_a_program_replaces_is_noticed(name, value, monkeypatch):
    assert is_as_in_files(nanoglu.Llama, "swiglu")
    monkeypatch.setattr(name, value)
    assert not is_as_in_files(nanoglu.Llama, "swiglu")


@pytest.mark.slow
def test_a_further_variant_trains_only_itself_and_an_extended_run_is_not_taken(text, capsys):
    flags = "--seeds 1 --ffn swiglu gelu"
    run(text, flags)
    shutil.move("out", "first")
    resume("first/gelu-seed0", "--steps 7")
    assert "Reused 1 of 3 runs" in run(text, flags, "relu")["notes"][-1]
    assert column("out/swiglu-seed0", "elapsed_s") == column("first/swiglu-seed0", "elapsed_s")
    shutil.move("out", "second")
    assert not run(text, flags, "--steps 7")["notes"]


@pytest.mark.slow
def test_another_metric_leaves_the_first_report_and_speed_is_timed_in_turns(text, monkeypatch):
    monkeypatch.setattr("analysis.comparing.turns.ROUNDS", 2)
    monkeypatch.setattr("analysis.comparing.training.ROUNDS", 2)
    before = run(text, "--ffn swiglu gelu --seeds 1")
    log = Path("out/gelu-seed0/metrics.jsonl")
    lines = [json.loads(line) | {"tokens_per_s": 1.0} for line in log.read_text().splitlines()]
    log.write_text("".join(json.dumps(line) + "\n" for line in lines))  # as on a very busy day
    assert run(text, "--ffn swiglu gelu --seeds 1 --metric tokens_per_s") == before
    gelu = json.loads(Path("out/results-tokens_per_s.json").read_text())["variants"][1]
    assert gelu["tokens_per_s"] > 1 and len(gelu["interval"]) == 2
    compare.main(words("out/swiglu-seed0 out/gelu-seed0 --metric tokens_per_s --out stored"))
    stored = results("stored")["variants"][1]
    assert stored["verdict"] == "cannot tell" and "not timed in turns" in stored["remark"]


@pytest.mark.slow
def test_against_takes_a_new_row_a_new_setting_and_a_figure_from_train_py(clone):
    clone.commit()
    clone.edit(
        ('    "relu": ', '    "mine": Variant(F.mish, True),\n    "relu": '),
        ("norm_eps: float = 1e-5", "norm_eps: float = 1e-5\n    extra: int = 0"),
    )
    Path("a.toml").write_text("extra = 1\n")
    out = clone.compare("--against HEAD --ffn mine --config a.toml --out out").out
    assert "HEAD trains without --extra, --ffn mine" in out
    head, edited = results()["variants"]
    assert head["val_loss"] != edited["val_loss"]
    line = '        figures["grad_norm"] = grad_norm\n'
    clone.edit((line, line + '        figures["twice"] = 2 * grad_norm\n'), file="train.py")
    assert "| twice " in clone.compare("--ffn swiglu mine --metric twice").out


def test_a_remark_says_no_more_than_the_interval_allows():
    (gap,) = gaps([[3.0] * 5, [3.01, 2.99, 3.02, 2.98, 3.0001]])
    assert gap.remark == f"the interval allows up to {gap.interval[1]:.2g}"
    (gap,) = gaps([[3.0] * 5, [3.0012, 3.0008, 3.0015, 3.0009, 3.0011]])
    assert gap.interval[0] > 0 and gap.verdict == "no detectable difference"


def test_a_report_names_the_weights_that_another_rule_trains():
    judged = Judgement([found := cell([[3.0, 3.1], [3.1, 3.3]])])
    for variant, rule in zip(found.variants, ["muon", "adamw"], strict=True):
        record = variant.first.record | {"trained_by": {"layers.0.mlp.w.weight": rule}}
        record |= {"epoch_tokens": 10**6, "texts": {"training": {"size": 1, "digest": "a"}}}
        for seed, result in variant.runs.items():
            settings = result.settings | {"optimizer": "muon"}
            variant.runs[seed] = replace(result, record=record, settings=settings)
    assert "in 1, unlike the baseline, adamw trains mlp.w" in judged.warnings(found)


@pytest.mark.parametrize("name", calibration.EDITS)
def test_the_calibrations_edits_apply(name):
    for file in "model.py", "train.py", "docs/ideas/gated-attention.patch":
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, file)
    calibration.apply(calibration.EDITS[name], Path.cwd())
    assert any(Path(n).read_text() != (ROOT / n).read_text() for n in ("model.py", "train.py"))


def test_an_unknown_figure_is_refused_before_any_run(text):
    assert "grad_norm" in refusal(run, text, "--metric nope") and not Path("out").exists()
