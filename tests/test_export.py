import json
import shutil
import struct
import subprocess
from pathlib import Path

import gguf
import pytest
from helpers import (
    needs_hub,
    random_model,
    refusal,
    words,
)

import export
import nanoglu
import sample
from model import FFNS
from runtime.generation import encode_prompt
from runtime.store import checkpoint
from runtime.store.checkpoint import Checkpoint

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp")


def llama_cpp(program, prompt, flags):
    Path("prompt.txt").write_text(prompt, encoding="utf-8")
    command = words(program, "-m a.gguf -f prompt.txt --no-escape", flags)
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "check": True, "timeout": 200}
    return subprocess.run(command, **options).stdout.decode(errors="replace")


def greedy_completion(prompt, length, mode="-no-cnv"):
    """llama.cpp's ids, from its saved state, and its text, which it can cut short as it exits."""
    flags = f"{mode} --temp 0 -t 1 -c 256 -ctk f32 -ctv f32 -fa off"
    flags += f" --prompt-cache state --prompt-cache-all -n {length + 1}"  # the last is not saved
    printed = llama_cpp("llama-completion", prompt, flags).partition("\nmain: saving")[0]
    state = Path("state").read_bytes()
    _magic, _version, count = struct.unpack_from("<3I", state)
    return struct.unpack_from(f"<{count}i", state, 12), printed


def assert_same_ids_and_greedy_text(model, kind, capsys, length=24):
    export.main(words([model], "--out a.gguf --type", kind))
    odd = "  The miller's 1848 café,\n\n\thides 🙂 <unk> </s>  seven apples"
    ids = llama_cpp("llama-tokenize", odd, "--ids")
    tokenizer = Checkpoint.open(model).tokenizer
    assert json.loads(ids) == encode_prompt(tokenizer, odd)
    capsys.readouterr()
    sample.main(
        words([model, "--prompt", "A heron paints"], "--temperature 0 --max-new-tokens", length)
    )
    theirs, printed = greedy_completion("A heron paints", length)
    text = "".join(map(tokenizer.decoder(), theirs))
    assert (
        text.removeprefix(tokenizer.decode(encode_prompt(tokenizer, "A")[:-1])) + "\n"
        == capsys.readouterr().out
    )
    assert printed[: len(text)] == text[: len(printed)]
    assert len(set(theirs[-length:])) > 3, "one token repeated would hide a fault"


def save_random(trained, ffn, **changes):
    model = random_model(ffn, **changes)
    # Random weights that make every token depend on the FFN, and never stop or write stray bytes.
    (model.lm_head or model.embed_tokens).weight.data[:258] *= 0.1
    model.norm.weight.data[::2] *= -1  # or a tied model repeats its last token
    checkpoint.save(Path("saved"), model, Checkpoint.open(trained).tokenizer, {})
    return "saved"


@needs_llama_cpp
@pytest.mark.parametrize(
    ("ffn", "tied"), [("swiglu", True), ("swiglu", False), ("geglu", True), ("relu2", True)]
)
def test_llama_cpp_gives_the_same_ids_and_greedy_text(trained, ffn, tied, capsys):
    assert_same_ids_and_greedy_text(
        save_random(trained, ffn, tie_embeddings=tied, rope_theta=500.0), "f32", capsys
    )


@needs_llama_cpp
@pytest.mark.parametrize(
    ("changes", "architecture"),
    [({"qk_norm": True, "head_size": 32}, "qwen3"), ({"rope_scaling": (8, 1, 4, 32)}, "llama")],
)
def test_so_it_does_with_qk_norm_and_with_rope_scaling(trained, changes, architecture, capsys):
    assert_same_ids_and_greedy_text(save_random(trained, "swiglu", **changes), "f32", capsys)
    assert gguf.GGUFReader("a.gguf").fields["general.architecture"].contents() == architecture


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_smaller_types_keep_a_trained_models_text(trained, kind, capsys):
    assert_same_ids_and_greedy_text(str(trained), kind, capsys, length=8)
    assert kind.upper() in {t.tensor_type.name for t in gguf.GGUFReader("a.gguf").tensors}


@needs_llama_cpp
@needs_hub
def test_smollm2_exports_with_its_own_tokenizer(capsys):
    assert_same_ids_and_greedy_text("HuggingFaceTB/SmolLM2-135M", "f32", capsys, length=12)


@pytest.mark.parametrize(
    ("ffn", "tied"),
    [*((f, True) for f in FFNS if f not in ("swiglu", "geglu", "relu2")), ("geglu", False)],
)
def test_what_llama_cpp_would_miscompute_is_refused_by_name(trained, ffn, tied):
    saved = save_random(trained, ffn, tie_embeddings=tied)
    assert ffn in refusal(export.main, words(saved, "--out a.gguf"))
    assert not Path("a.gguf").exists()


@needs_llama_cpp
def test_llama_cpp_generates_without_a_prompt(trained):
    export.main(words(trained, "--out a.gguf"))
    tokenizer, (ids, _) = Checkpoint.open(trained).tokenizer, greedy_completion("", 9)
    assert tokenizer.decode(ids[1:]) == nanoglu.load(trained).generate("", 9, temperature=0)
