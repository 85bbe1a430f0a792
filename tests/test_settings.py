import importlib
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, finish, refusal, start, words

import train
from configs.settings import Settings, preset_names
from runtime import machine, memory
from runtime.optimizer import default_lr
from runtime.store.options import read_config, read_options


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dim 96 --heads 5", "--heads can be 1, 2, 3, 4, 6, 8"),
        ("--dim 12 --heads 4", "even"),
        ("--heads 4 --kv-heads 3", "it can be 1, 2, 4"),
        ("--ffn swishglu", "not one of swiglu, geglu"),
        ("--data missing.txt", "missing.txt: no such file"),
        ("--config missing.toml", "neither a file nor a preset"),
        ("--stepz 3", "did you mean --steps"),
        ("--steps 0", "--steps must be at least 1"),
        ("--lr nan", "--lr must be above 0"),
        ("--dropout 1", "below 1"),
        ("--encoding klingon", "not a text encoding"),
        ("--vocab-size 999999", "at most 262144"),
        ("--device cpu --precision fp16", "needs a GPU"),
        ("--batch-size 12 --micro-batch-size 5", "it can be 1, 2, 3, 4, 6, 12"),
        ("--dim 65536 --layers 999", "GB of memory"),
        ("--resume nowhere", "is not a run"),
        ("--init-from nowhere", "no such run"),
    ],
)
def test_a_bad_setting_gets_one_line_before_any_work(flags, cause, cache):
    assert cause in refusal(train.main, words(flags))
    assert not cache.exists() and not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("layerz = 2", "layerz is not a setting; did you mean layers?"),
        ('steps = "many"', "steps must be of type int"),
        ("steps = true", "steps must be of type int"),
        ("data = [1]", "data must be of type str"),
        ("steps = ", "not valid TOML"),
        ('ffn = "tanh"', "--ffn tanh is not one of"),
    ],
)
def test_a_bad_toml_file_gets_one_line(toml, cause):
    Path("a.toml").write_text(toml)
    assert cause in refusal(train.main, words("--config a.toml"))


def test_flags_override_the_file_which_overrides_the_defaults():
    Path("a.toml").write_bytes(
        b'\xef\xbb\xbfdim = 64\r\nsteps = 5\r\nlr = 1\r\nkv-heads = 1\r\ndata = "a.txt"\r\n'
    )
    settings, _ = read_options(words("--steps", Settings.steps, "--config a.toml"))
    assert (settings.dim, settings.kv_heads, settings.lr) == (64, 1, 1.0)
    assert (settings.steps, settings.context) == (Settings.steps, Settings.context)
    assert settings.data == (str(Path("a.txt").absolute()),)


@pytest.mark.parametrize("name", preset_names())
def test_presets_are_valid_listed_and_equally_large_for_every_ffn(name, capsys):
    settings = Settings(**read_config(name))
    settings.check()
    plain = replace(settings, ffn="gelu")
    assert settings.model_config().parameters == plain.model_config().parameters
    adamw, _ = train.read_options(["--config", name, "--optimizer", "adamw"])
    assert adamw.lr == default_lr(adamw)  # --optimizer alone switches to a fitting rate.
    with pytest.raises(SystemExit):
        train.main(["--help"])
    assert name in capsys.readouterr().out


def test_dry_run_counts_a_70b_model_without_allocating_it(capsys, cache):
    shape = "--dim 8192 --layers 80 --heads 64 --kv-heads 8 --ffn-multiplier 1.3 --multiple-of 4096"
    train.main(words(shape, "--vocab-size 32000 --no-tie-embeddings --dry-run --max-bytes 9999"))
    out = capsys.readouterr().out
    assert "68,976,648,192 parameters" in out  # Llama-2 70B
    assert "28,672" in out and "FLOPs" in out and "GB" in out
    assert not list(Path().iterdir())


def test_a_dry_runs_memory_includes_python_and_torch(capsys):
    train.main(words(TINY, "--dry-run --max-bytes 9999"))
    whole, *parts = map(float, re.findall(r"([\d.]+)\s+GB", capsys.readouterr().out))
    assert len(parts) == 3 and parts[2] > 0.1 and whole == pytest.approx(sum(parts), abs=0.02)


@pytest.mark.parametrize("verb", ["train", "sample", "eval", "compare", "export"])
def test_help_shows_defaults(verb, capsys):
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(verb).main(["--help"])
    out = capsys.readouterr().out
    assert "(default: " in out and "{None}" not in out


@pytest.mark.slow
def test_no_command_loads_datasets_to_start():
    code = "import sys, compare, eval, export, sample, train; print(*sys.modules)"
    loaded = set(finish(start("-c", [code], cwd=ROOT))[0].split())
    assert "tyro" in loaded and "datasets" not in loaded


def test_auto_precision_follows_what_is_native(monkeypatch):
    for native, precision in (True, "bf16"), (False, "fp16"):
        monkeypatch.setattr(
            torch.cuda,
            "is_bf16_supported",
            lambda including_emulation=True, n=native: n or including_emulation,
        )
        assert machine.choose_precision("auto", "cuda") == precision
    monkeypatch.setattr(machine.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert machine.choose_precision("auto", "cpu") == "fp32"


def test_a_long_context_with_a_large_vocabulary_is_split_into_micro_batches():
    settings = Settings(context=2048, vocab_size=50_000, device="cpu")
    assert memory.micro_batch_size(settings, settings.model_config(), 1) == 1
    assert memory.micro_batch_size(Settings(device="cpu"), Settings().model_config(), 1) == 16


@pytest.mark.parametrize(
    ("works", "cause"), [(False, "driver cannot start"), (True, "no kernels for the V100")]
)
def test_a_gpu_that_this_torch_cannot_use_is_named_with_the_remedy(
    works, cause, monkeypatch, capsys
):
    answers = {"device_count": 1, "is_available": works, "get_device_name": "V100"}
    answers |= {"get_device_capability": (7, 0), "get_arch_list": ["sm_75", "sm_120"]}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert re.search(f"{cause}.*pytorch.org", refusal(train.main, words("--device cuda")))
    assert machine.choose_device("cpu") == "cpu" and not capsys.readouterr().err
    if not works:
        assert machine.choose_device("auto") != "cuda" and cause in capsys.readouterr().err


def test_the_memory_check_counts_ddps_copy_of_the_gradients():
    config = Settings().model_config()
    alone, together = (memory.memory_needed(Settings(), config, n)[0] for n in (1, 2))
    assert together - alone == 4 * config.parameters
