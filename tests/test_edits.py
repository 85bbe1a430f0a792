"""Edit a copy of model.py as a researcher would, and run the real commands on it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_same_run, column, refusal
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import sample

STEADY = "--warmup 0 --decay 0"  # so that a run extended to N steps equals one planned for N
BLOCK_END = "        self.dropout = config.dropout\n"
FFN_HALF = "return x + self.drop(self.mlp(self.post_attention_layernorm(x)))"
LOSS = "F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())"
MASK = ".tril(S - T)\n"
WINDOW = ".tril(S - T).triu(S - T - 22)\n"


def assert_passes_for_no_llama(clone):
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained("run/best", trust_remote_code=False)
    with pytest.raises(KeyError, match="model.py"):
        LlamaForCausalLM.from_pretrained("run/best")
    assert "model.py" in clone.refusal("export", "run --out a.gguf")
    assert "model.py" in refusal(sample.main, ["run"])  # the stock code


@pytest.mark.slow
def test_parameters_of_any_rank_and_stock_modules_are_trained_counted_saved_and_resumed(
    clone, trained
):
    added = """
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.gains = nn.Parameter(torch.ones(1, config.dim))
        self.cube = nn.Parameter(0.1 * torch.randn(1, 1, config.dim))
        self.square = nn.Parameter(0.1 * torch.randn(config.dim, config.dim))
        self.unused = nn.Linear(2, 2)
        self.first = Linear(config.dim, out=config.dim)
        self.second = Linear(config.dim, out=config.dim)
        self.stack = nn.Sequential(nn.Linear(config.dim, config.dim), nn.Dropout(0.1))
        self.batch_norm = nn.BatchNorm1d(config.dim)
        self.conv = nn.Conv1d(config.dim, config.dim, 3, padding=2, groups=config.dim)
"""
    forward = """h = self.post_attention_layernorm(x)
        h = h + self.conv(self.batch_norm(h.mT))[..., :-2].mT  # which no KV cache covers
        h = h + 0.1 * self.stack(self.second(self.first(h @ self.square)))
        return x + self.scale * self.gains * self.mlp(h + self.cube)"""
    clone.edit((BLOCK_END, BLOCK_END + added), (FFN_HALF, forward))
    # BatchNorm's statistics are over all positions.
    assert "sees the future in training mode" in clone.refusal("train", clone.small)
    said = clone.train("--out run --steps 4 --allow-future", STEADY).err
    early = load_file("run/last/model.safetensors")
    clone.run("train", "--resume run --steps 30")
    clone.train("--out whole --steps 30 --eval-every 4 --allow-future", STEADY)
    assert column("run", "train_loss") == column("whole", "train_loss")
    late = load_file("run/last/model.safetensors")
    torch.testing.assert_close(late, load_file("whole/last/model.safetensors"), rtol=0, atol=0)
    assert {"model.layers.1.batch_norm.running_var", "model.layers.0.scale"} < late.keys()
    assert all(torch.equal(early[name], late[name]) == ("unused" in name) for name in late)
    assert (early["model.layers.0.gains"] - 1).abs().max() < 0.1

    count = clone.assert_commands_run_the_plain_model()
    each = 1 + 48 + 48 + 48**2 + 6 + 2 * 48**2 + 48 * 49 + 2 * 48 + 4 * 48
    assert count == json.loads((trained / "run.json").read_text())["parameters"] + 2 * each
    assert f"{count:,} parameters" in said and "sampling goes without one" in said
    assert f"{count:,} parameters" in clone.train("--dry-run").out
    assert_passes_for_no_llama(clone)


SILENT_EDITS = {
    "window": (MASK, WINDOW),
    "residual": (FFN_HALF, FFN_HALF.replace("x + ", "x + 0.5 * ")),
    "activation": ('"swiglu": Variant(F.silu', '"swiglu": Variant(F.mish'),
    "rope": ("positions * frequencies", "positions * frequencies / 2"),
    "clamp": ("self.activation(gate) * up", "self.activation(gate) * up.clamp(-20, 20)"),
    "softcap": ("        if targets is None:", "        logits = 90 * (logits / 90).tanh()\n"
                "        if targets is None:"),
    "size": ("return self.o_proj(y)", "return self.o_proj(y) * (1 + (D > 40))"),
}  # fmt: skip


@pytest.mark.parametrize("name", SILENT_EDITS)
def test_code_that_computes_something_else_cannot_open_a_checkpoint(clone, trained, name):
    clone.edit(SILENT_EDITS[name])
    assert "--allow-edits" in clone.refusal("sample", trained)


def test_an_edit_that_shows_only_far_into_the_context_is_obeyed(clone):
    clone.edit(SILENT_EDITS["window"])
    clone.train("--out run --steps 40")
    assert (clone.root / "model.py").read_bytes() == Path("run/model.py").read_bytes()
    Path("run/model.py").write_text("raise SystemExit('the copy is only for reading')")
    clone.assert_commands_run_the_plain_model()
    assert_passes_for_no_llama(clone)
    clone.edit(("S - T - 22", "S - T - 23"))
    for script, flags in ("eval", "run"), ("train", "--resume run --steps 41"):
        assert "model.py" in clone.refusal(script, flags)


def test_the_same_function_in_other_words_is_still_a_llama(clone, trained):
    clone.edit(("Variant(F.silu, True,", "Variant(lambda z: z * z.sigmoid(), True,"))
    shutil.copytree(trained, "old")
    assert "trains has changed" in clone.run("train", "--resume old --steps 121").err
    assert Path("old/model.py").read_bytes() == (ROOT / "model.py").read_bytes()
    assert Path("old/model-2.py").read_bytes() == (clone.root / "model.py").read_bytes()
    clone.train("--out run --steps 2")
    assert AutoModelForCausalLM.from_pretrained("run/best").config.model_type == "llama"


def test_a_row_that_llama_cpp_does_not_compute_is_not_exported_under_its_old_name(clone):
    clone.edit(('Variant(F.silu, True, "silu")', 'Variant(F.mish, True, "mish")'))
    clone.train("--out run --steps 2")
    assert AutoModelForCausalLM.from_pretrained("run/best").config.hidden_act == "mish"
    assert "llama.cpp" in clone.refusal("export", "run --out a.gguf")


@pytest.mark.slow
def test_an_edited_loss_is_trained_on_and_the_held_out_loss_stays_in_nats(clone):
    flags = "--steps 3 --embed-init 0"  # so that the first logits are near zero
    clone.train("--out plain", flags)
    clone.edit((LOSS, LOSS + " + 1e-2 * logits.logsumexp(-1).square().mean()"))
    clone.train("--out run", flags)
    plain = column("plain", "train_loss")[0]
    assert column("run", "train_loss")[0] == pytest.approx(plain + 1e-2 * 5.99**2, abs=0.01)
    clone.assert_commands_run_the_plain_model()


@pytest.mark.slow
def test_a_comparison_reuses_runs_only_while_the_code_is_the_same(clone):
    clone.compare("--ffn swiglu gelu")
    (first,) = Path("runs").iterdir()
    clone.edit(("# GPT-2's", "# a comment"), ("Works on each position", "Acts on each position"))
    assert "held-out loss" not in clone.compare("--ffn swiglu gelu").err  # nothing trains
    clone.edit(("weight.zero_()", "weight.fill_(0.01)"))  # the same logits, but another start
    assert "holds another comparison" in clone.refusal(
        "compare", clone.small, "--steps 3 --layers 1 --ffn swiglu gelu --lr 0.02 --out", first
    )
    clone.compare("--ffn swiglu gelu")
    (second,) = set(Path("runs").iterdir()) - {first}
    runs = first / "gelu-seed0", second / "gelu-seed0"
    assert column(runs[0], "val_loss") != column(runs[1], "val_loss")
    assert "differ in: model.py" in clone.run("compare", *runs).out


@pytest.mark.slow
def test_added_fields_of_any_plain_type_are_flags_and_toml_keys(clone):
    fields = """norm_eps: float = 1e-5
    shift: float = 0.0
    taps: tuple[int, ...] = (1,)
    cap: int | None = 5
    kind: __import__("typing").Literal["a", "b"] = "a"
"""
    clone.edit(("norm_eps: float = 1e-5\n", fields), ("x, cos, sin, cache", "x + self.config.shift, cos, sin, cache"))  # fmt: skip # noqa: E501
    Path("a.toml").write_text('taps = [2, 3]\nkind = "b"\n')
    clone.train("--out run --steps 2 --config a.toml --shift -1 --cap None")
    stored = json.loads(Path("run/best/config.json").read_text())["nanoglu_config"]
    assert stored.items() >= {"shift": -1, "cap": None, "kind": "b"}.items()
    assert stored["taps"] == [2, 3]
    clone.run("train", "--config run/config.toml --out again")
    assert_same_run("run", "again")
    clone.run("train", "--resume run --steps 3")
    assert "--shift was -1.0, not 0.0" in clone.refusal("train", "--resume run --shift 0")
    clone.edit(("shift: float", "decay: float"), ("self.config.shift", "self.config.decay"))
    assert "decay" in clone.refusal("train", clone.small)


def test_an_edited_default_is_the_flags_default(clone):
    clone.edit(('ffn: str = "swiglu"', 'ffn: str = "relu"'))
    assert "relu of width" in clone.train("--dry-run").out


def test_the_pages_function(clone):
    base, new = clone.follow("A new activation")
    assert base["val_loss"] != new["val_loss"]
    folder = Path("out", new["runs"][0], "best")
    assert AutoModelForCausalLM.from_pretrained(folder).config.hidden_act == "mish"


@pytest.mark.slow
def test_the_pages_learned_beta(clone):
    base, new = clone.follow("An activation with parameters")
    assert new["parameters"] == base["parameters"] + 1 and base["val_loss"] != new["val_loss"]
    betas = [w.item() for name, w in load_file("run/last/model.safetensors").items() if "beta" in name]  # fmt: skip # noqa: E501
    assert len({1.0, *betas}) == 3
    clone.assert_commands_run_the_plain_model()
    assert_passes_for_no_llama(clone)


def test_an_activation_that_asks_gets_the_config_and_keeps_the_cache(clone):
    module = """class Wide(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.beta = nn.Parameter(torch.ones(config.width))

    def forward(self, z):
        return z * torch.sigmoid(self.beta * z)


class Variant("""
    clone.edit(("class Variant(", module), ('(F.silu, True, "silu")', "(Wide, True)"))
    said = clone.train("--out run --steps 9").err
    assert "KVCache" not in said and "Warning" not in said
    clone.assert_commands_run_the_plain_model()


def test_the_pages_whole_ffn(clone):
    base, new = clone.follow("Another kind of FFN")
    assert new["parameters"] == pytest.approx(base["parameters"], rel=0.01)
    assert base["val_loss"] != new["val_loss"]


@pytest.mark.slow
def test_the_pages_setting(clone, trained):
    base, new = clone.follow("A new setting")
    assert base["val_loss"] != new["val_loss"]
    clone.assert_commands_run_the_plain_model()
    assert_passes_for_no_llama(clone)
    scores = json.loads(clone.run("eval", trained, "--json").out)  # it has no such field
    assert scores["val_loss"] == column(trained, "val_loss")[-1]
    clone.revert()
    runs = [Path("out", variant["runs"][0]) for variant in (base, new)]
    clone.run("eval", runs[0])
    assert "logit_cap (0.0, 15.0)" in clone.run("compare", *runs).out


def test_a_print_in_model_py_fires_for_every_token(clone, trained):
    clone.edit(("        B, T, D = x.shape\n", "        B, T, D = x.shape\n        print('<>')\n"))
    assert clone.run("sample", trained, "--max-new-tokens 25 --seed 0").out.count("<>") >= 2 * 25


def test_a_term_too_small_to_show_in_the_loss_is_still_computed(clone):
    clone.edit((LOSS, LOSS + " + 1e-9 * (print('<>') or logits.logsumexp(-1).square().mean())"))
    assert clone.train("--steps 3").out.count("<>") == 3 + 1  # One pass counts the FLOPs.


OWN_LOSSES = """logits, flat = forward(inputs), targets.view(-1)
                        spellings = [
                            F.cross_entropy(logits.view(-1, logits.size(-1)), flat),
                            F.cross_entropy(logits.mT, targets, reduction="none").mean(),
                            logits.logsumexp(-1).mean()
                            - logits.gather(2, targets[..., None]).mean(),
                        ]
                        loss = sum(spellings) / len(spellings)"""


def test_a_loss_written_in_the_training_step_works_however_it_is_spelt(clone):
    clone.train("--out plain --steps 4")
    imports = "import torch\n", "import torch\nimport torch.nn.functional as F\n"
    clone.edit(imports, ("loss = forward(inputs, targets)", OWN_LOSSES), file="train.py")
    clone.train("--out run --steps 4")
    assert column("run", "train_loss") == pytest.approx(column("plain", "train_loss"), rel=1e-4)


def test_an_edit_locks_nobody_out_of_a_checkpoint(clone, trained, text):
    gain = "        self.gain = nn.Parameter(torch.tensor(0.9))\n"
    clone.edit(
        (BLOCK_END, BLOCK_END + gain), (FFN_HALF, FFN_HALF.replace("x + ", "x + self.gain * "))
    )
    assert "--allow-edits" in clone.refusal("eval", trained)
    scored = clone.run("eval", trained, "--json --allow-edits")
    assert 0 < abs(json.loads(scored.out)["val_loss"] - column(trained, "val_loss")[-1]) < 0.2
    assert clone.run("sample", trained, "--allow-edits --max-new-tokens 9").out
    flags = "--steps 2 --log-every 1 --out run --init-from", trained, "--data", text
    said = clone.run("train", *flags).err
    assert "model.layers.0.gain, model.layers.1.gain, which start afresh" in said
    assert column("run", "train_loss")[0] < 0.5 * column(trained, "train_loss")[0]
    assert Path("run/best/model.py").read_bytes() == (clone.root / "model.py").read_bytes()
    Path("run/best/model.py").write_text("raise SystemExit('the copy is only for reading')")
    clone.run("sample", "run --max-new-tokens 2")


def test_the_pages_extra_figure(clone):
    clone.follow("Logging another figure")
    assert len(column("run", "logit_size")) == 20 and min(column("run", "logit_size")) > 0
    clone.edit(("logits.detach().std()", "logits.detach().std(-1)"))
    assert "figure logit_size has" in clone.refusal("train", clone.small)


def test_a_print_in_forward_first_meets_the_real_model_and_batch(clone):
    line = "        B, T, D = x.shape\n"
    clone.edit((line, line + "        print(B, T, D)\n"))
    assert clone.train("--steps 1 --negatives 16").out.startswith("8 32 48\n")
