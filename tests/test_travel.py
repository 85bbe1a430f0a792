"""An edited model opens anywhere, other families come in, and a checkpoint can be shared."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import ROOT, column, finish, prose, random_tokens, refusal, start, train, words
from test_export import assert_same_ids_and_greedy_text, needs_llama_cpp
from test_python import SMALL
from transformers import AutoModelForCausalLM

import eval as eval_command
import export
import nanoglu
import sample
import train as train_command
from runtime.generation import encode_prompt
from runtime.store.checkpoint import Checkpoint

NEW_ROW = '    "relu": ', '    "mine": Variant(lambda z: z * z.tanh(), True),\n    "relu": '
WINDOW = ".tril(S - T)\n", ".tril(S - T).triu(S - T - 3)\n"


class Shifted(nanoglu.Llama):
    def __init__(self, config, seed=0):
        super().__init__(config, seed)
        self.shift = torch.nn.Parameter(torch.full([config.dim], 0.3))
        self.norm.register_forward_hook(lambda module, inputs, output: output + self.shift)


def test_trust_code_opens_differently_edited_models_side_by_side(clone, text, capsys):
    clone.edit(NEW_ROW, WINDOW)
    clone.train("--steps 9 --ffn mine --out run")
    greedy = "--temperature 0 --max-new-tokens 12 --prompt The"
    expected = clone.run("sample", "run", greedy).out
    other = nanoglu.fit(data=text, model=Shifted, steps=3, **SMALL).folder
    shutil.move(other / "best", "moved")
    for name in "run", "moved":
        assert "--trust-code" in refusal(sample.main, [name])
    assert "warning" not in capsys.readouterr().err
    first, second = (nanoglu.load(name, trust_code=True) for name in ("run", "moved"))
    assert first.generate("The", 12, temperature=0) + "\n" == expected
    assert second.model.shift.mean().item() != 0.3 and second.generate("The", 3)
    sample.main(words("run --trust-code", greedy))
    assert capsys.readouterr() == (expected, "")
    scores = eval_command.evaluate(eval_command.Flags("run", trust_code=True))
    assert scores["val_loss"] == min(column("run", "val_loss"))
    assert "llama.cpp cannot" in refusal(export.main, words("run --trust-code --out a.gguf"))


def test_without_the_flag_no_code_of_a_checkpoint_runs(text):
    run = nanoglu.fit(data=text, model=Shifted, steps=1, **SMALL).folder
    for path in run.rglob("*.py"):
        path.write_text("open('ran', 'w')")
    for command, flags in (sample, ""), (eval_command, ""), (export, "--out a.gguf"):
        refusal(command.main, words(run, flags))
    sample.main(words(run, "--allow-edits --max-new-tokens 1"))
    train_command.main(words("--steps 1 --init-from", run, "--data", text))
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_llama_opens_and_exports_whatever_the_working_tree_holds(clone, trained):
    clone.edit(WINDOW)
    assert "--trust-code" in clone.refusal("export", trained, "--out a.gguf")
    clone.run("export", trained, "--out a.gguf --trust-code")
    export.main(words(trained, "--out stock/a.gguf"))
    assert Path("a.gguf").read_bytes() == Path("stock/a.gguf").read_bytes()
    assert not list(trained.glob("best/*.py"))


@pytest.mark.parametrize("release", ["1-893bc88", "1-5d23453", "1-d6c28ad"])
def test_an_earlier_releases_edited_run_opens_with_its_own_code(release, cache):
    shutil.copytree(ROOT / "tests/formats" / release, ".", dirs_exist_ok=True)
    assert "--trust-code" in refusal(sample.main, ["edited"])
    scores = eval_command.evaluate(eval_command.Flags("edited", trust_code=True))
    assert scores["val_loss"] == pytest.approx(min(column("edited", "val_loss")), rel=1e-4)
    assert nanoglu.load("edited", trust_code=True).generate("A heron", 3).startswith("A heron")


def test_a_run_with_the_qk_norm_of_the_old_example_is_not_taken_for_ours(text):
    shutil.copytree(ROOT / "tests/formats/1-d6c28ad", ".", dirs_exist_ok=True)
    assert not Checkpoint.open("edited").config.qk_norm
    for flags in "--config edited/config.toml", "--resume edited --steps 11":
        assert "not today's --qk-norm" in refusal(train_command.main, words(flags))


ELSEWHERE = """
import sys, torch
sys.modules.update(nanoglu=None, model=None, runtime=None)  # so that importing them fails
name, expected = "moved", torch.load("expected.pt")
exec(open("moved/README.md").read().split("```")[1].removeprefix("python"))
torch.testing.assert_close(model(expected["ids"]).logits, expected["logits"])
for side in "left", "right":
    prompts = ["A heron paints the", "Nobody"]
    batch = tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt")
    logits, real = model(**batch).logits, batch.attention_mask.bool()
    assert not real.all()
    for row in range(2):
        alone = model(batch.input_ids[row, real[row]][None]).logits[0]
        torch.testing.assert_close(logits[row, real[row]], alone)
batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
new = model.generate(**batch, max_new_tokens=9, do_sample=False)[1, -9:]
assert new.tolist() == expected["greedy"]
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["edit", "subclass"])
def test_it_opens_in_transformers_without_nanoglu_as_its_card_says(kind, clone, text):
    if kind == "edit":
        clone.edit(NEW_ROW, WINDOW)
        clone.train("--steps 20 --ffn mine --out run")
    else:
        nanoglu.fit(data=text, model=Shifted, steps=20, out="run", **SMALL)
    lm, ids = nanoglu.load(shutil.move("run/best", "moved"), trust_code=True), random_tokens(2, 30)
    prompt = torch.tensor([encode_prompt(lm.tokenizer, "Nobody")])
    greedy = lm.model.generate(prompt, 9, 0)[0, -9:].tolist()
    torch.save({"ids": ids, "logits": lm.model(ids), "greedy": greedy}, "expected.pt")
    finish(start("-c", [ELSEWHERE], env={"HF_MODULES_CACHE": "modules"}))


@pytest.mark.slow
def test_a_save_says_what_it_does_not_carry(clone):
    (clone.root / "mine.py").write_text("SCALE = 0.5\n")
    clone.edit(
        ("import torch\n", "import mine\nimport torch\n"), ("o_proj(y)", "o_proj(mine.SCALE * y)")
    )
    assert "does not carry the module mine," in clone.train("--steps 1").err


def test_so_it_does_of_a_subclass_that_uses_its_programs_names(text, capsys):
    class Mine(Shifted):
        def extra_repr(self):
            return str(SMALL)

    nanoglu.fit(data=text, model=Mine, steps=1, **SMALL)
    assert "does not carry the name SMALL," in capsys.readouterr().err


LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3["original_max_position_embeddings"] = 8192
# All but the sizes are as in the published configs.
FAMILIES = {
    "Llama-3.1": (
        "Llama",
        {"rope_theta": 5e5, "rope_scaling": LLAMA_3 | {"factor": 8.0}, "rms_norm_eps": 1e-5}
        | {"max_position_embeddings": 131_072, "head_dim": 128},
    ),
    "Llama-3.2": (
        "Llama",
        {"rope_theta": 5e5, "rope_scaling": LLAMA_3 | {"factor": 32.0}, "rms_norm_eps": 1e-5}
        | {"max_position_embeddings": 131_072, "head_dim": 64, "tie_word_embeddings": True},
    ),
    "Qwen3": (
        "Qwen3",
        {"rope_theta": 1e6, "max_position_embeddings": 40_960, "head_dim": 128}
        | {"tie_word_embeddings": True, "max_window_layers": 28, "use_sliding_window": False},
    ),
    "Mistral": (
        "Mistral",
        {"rope_theta": 1e6, "max_position_embeddings": 32_768, "sliding_window": None}
        | {"rms_norm_eps": 1e-5},
    ),
}


@pytest.fixture(params=FAMILIES)
def family(request, trained):
    name, values = FAMILIES[request.param]
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 400}
    config = getattr(transformers, f"{name}Config")(
        **shape, **values, bos_token_id=1, eos_token_id=1
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data = torch.randn(weight.shape) * 0.15 + (weight.ndim == 1)
    model.lm_head.weight.data[:258] *= 0.1  # So that it neither stops nor writes stray bytes.
    model.model.norm.weight.data[::2] *= -1  # Or a tied model repeats its last token.
    model.save_pretrained("published")
    tokenizer = Checkpoint.open(trained).tokenizer
    for file, content in tokenizer.files.items():
        Path("published", file).write_bytes(content)
    return name.lower()


@torch.no_grad()
def assert_same_logits(name):
    tokens = random_tokens(1, 700)
    theirs = AutoModelForCausalLM.from_pretrained(name)
    torch.testing.assert_close(
        nanoglu.load(name).model(tokens), theirs(tokens).logits, atol=2e-3, rtol=0
    )
    return theirs.config.model_type


def test_a_published_family_computes_as_in_transformers(family):
    assert assert_same_logits("published") == family


@pytest.mark.slow
def test_it_is_fine_tuned_to_chat_and_saved_under_its_own_type(family):
    rows = ({"prompt": line, "completion": "Yes."} for line in prose(2000).splitlines())
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = nanoglu.fit(init_from="published", data="a.jsonl", steps=3, precision="fp32", out="run")
    nanoglu.fit(resume=run, steps=4)
    assert assert_same_logits("run/last") == family and not list(Path("run/last").glob("*.py"))
    assert nanoglu.load(run).chat("Well?", max_new_tokens=3, temperature=0)


@needs_llama_cpp
@pytest.mark.slow
def test_it_computes_as_in_llama_cpp(family, capsys):
    assert_same_ids_and_greedy_text("published", "f32", capsys)


def test_a_model_trained_with_qk_norm_is_a_qwen3_unless_its_ffn_is_plain(text):
    run = train(text, "run", "--steps 9 --qk-norm --head-size 12 --context 700 --batch-size 1")
    assert assert_same_logits(run / "best") == "qwen3"
    plain = train(text, "plain", "--steps 1 --qk-norm --ffn gelu")
    assert Checkpoint.open(plain).stored["model_type"] == "nanoglu"
    assert "--head-size must be even" in refusal(train, text, "bad", "--head-size 7")
    assert "as in 8 1 4 8192" in refusal(train, text, "bad", "--rope-scaling 8")


def test_a_card_has_the_score_and_no_file_a_path_and_an_edited_card_stays(trained, text):
    card = (trained / "best/README.md").read_text("utf-8")
    assert f"{min(column(trained, 'val_bpb')):.3f} bits a byte" in card and "dim 48" in card
    for path in (trained / "best").iterdir():
        assert not re.search(rb"pytest|prose\.txt|twice a year", path.read_bytes()), path
    shutil.copytree(trained, "run")
    Path("run/best/README.md").write_text(mine := card.replace("A language model", "My model"))
    train_command.main(words("--resume run --steps 200"))
    assert Path("run/best/README.md").read_text() == mine
    assert "| Step | 200 |" in Path("run/last/README.md").read_text()
