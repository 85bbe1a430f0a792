"""Checkpoints going out to transformers, and published models coming in."""

import json
import math
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from helpers import (
    column,
    log,
    needs_hub,
    prose,
    random_model,
    refusal,
    resume,
    train,
    words,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import eval as eval_command
import export
import sample
import train as train_command
from configs.settings import Settings
from data.corpus import prepare
from model import FFNS
from runtime.generation import encode_prompt
from runtime.store import checkpoint
from runtime.store.checkpoint import Checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture
def scored(capsys):
    def run(*flags):
        capsys.readouterr()
        eval_command.main(words(*flags, "--json"))
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A sharded, untied Llama from transformers, with a tokenizer that works like Llama 2's."""
    folder = tmp_path_factory.mktemp("published")
    inner = tokenizers.SentencePieceBPETokenizer()
    inner.train_from_iterator(
        [prose(9000)], 150, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    inner.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Prepend("▁")])
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner._tokenizer, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    shape = {
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
    }
    config = transformers.LlamaConfig(
        vocab_size=160, rope_theta=5e5, initializer_range=0.2, **shape
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="80KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return folder


@pytest.mark.parametrize(
    ("ffn", "tied"), [*((ffn, True) for ffn in FFNS), ("swiglu", False), ("gelu", False)]
)
@torch.no_grad()
def test_transformers_opens_a_checkpoint_and_gives_the_same_ids_and_logits(trained, ffn, tied):
    tokenizer = Checkpoint.open(trained).tokenizer
    model = random_model(ffn, tie_embeddings=tied, rope_theta=500.0)
    checkpoint.save(Path("saved"), model, tokenizer, {})
    theirs, info = AutoModelForCausalLM.from_pretrained("saved", output_loading_info=True)
    assert not any(info.values())
    ids = AutoTokenizer.from_pretrained("saved")(prose(900)).input_ids
    assert ids == encode_prompt(tokenizer, prose(900))
    tokens = torch.tensor([ids[:80]])
    torch.testing.assert_close(model(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)
    assert torch.equal(Checkpoint.open("saved").load()(tokens), model(tokens))


def test_eval_repeats_the_logged_figure(text, scored):
    run = train(text, "run", "--steps 20 --precision bf16")
    result, line = scored(run), log(run)[-1]
    assert (result["val_loss"], result["val_bpb"]) == (line["val_loss"], line["val_bpb"])
    assert result["perplexity"] == pytest.approx(math.exp(line["val_loss"]))


@torch.no_grad()
def test_eval_agrees_with_a_plain_loop_over_transformers(trained, scored, capsys):
    content = prose(9000, seed=5)
    Path("other.txt").write_text(content, encoding="utf-8")
    tokenizer = AutoTokenizer.from_pretrained(trained / "best")
    model = AutoModelForCausalLM.from_pretrained(trained / "best")
    ids = torch.tensor(
        [tokenizer.bos_token_id, *tokenizer(content, add_special_tokens=False).input_ids]
    )
    nats = 0.0
    for first in range(0, len(ids) - 1, 32):
        window = ids[first : first + 33]
        logits = model(window[None, :-1]).logits[0]
        nats += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    result = scored(trained, "--data other.txt")
    assert result["val_loss"] == pytest.approx(nats / (len(ids) - 1), rel=1e-5)
    assert result["val_bpb"] == pytest.approx(nats / math.log(2) / len(content.encode()), rel=1e-5)
    eval_command.main(words(trained, "--data other.txt"))
    assert f"{result['val_bpb']:.4f}" in capsys.readouterr().out


def test_eval_of_a_lone_checkpoint_asks_for_data(published):
    assert "--data" in refusal(eval_command.main, [str(published)])


def assert_matches_transformers(name, prompt, tolerance, capsys):
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, ours = AutoTokenizer.from_pretrained(name), Checkpoint.open(name)
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    assert tokens[0].tolist() == ours.tokenizer.encode(prompt)
    with torch.no_grad():
        torch.testing.assert_close(
            ours.load()(tokens), theirs(tokens).logits, atol=tolerance, rtol=0
        )
    greedy = theirs.generate(tokens, max_new_tokens=12, do_sample=False)[0]
    capsys.readouterr()
    sample.main(
        words([name, "--prompt", prompt], "--temperature 0 --max-new-tokens 12 --device cpu")
    )
    assert capsys.readouterr().out == tokenizer.decode(greedy, skip_special_tokens=True) + "\n"


def test_a_sharded_untied_model_computes_as_in_transformers(published, capsys):
    assert_matches_transformers(str(published), "The miller hides the ladder", 1e-4, capsys)


@needs_hub
def test_smollm2_computes_as_in_transformers(capsys):
    assert_matches_transformers(SMOLLM, prose(300) + "In 1848, the", 1e-3, capsys)


def test_a_published_tokenizer_gives_the_tokens_of_the_uncut_text(published, text):
    tokenizer = Checkpoint.open(published).tokenizer
    tokens = prepare(Settings(data=(str(text),), val_bytes=0), tokenizer).train
    expected = AutoTokenizer.from_pretrained(published)(text.read_text("utf-8")).input_ids
    assert tokens.read(0, tokens.count).tolist() == expected


def test_fine_tuning_keeps_the_tokenizer_lowers_the_loss_and_resumes_without_its_base(
    published, text, capsys, scored
):
    shutil.copytree(published, "base")
    train_command.main(words("--init-from base --steps 10 --batch-size 2 --out run --data", text))
    before = float(capsys.readouterr().err.partition("before    held-out loss ")[2].split()[0])
    assert scored("run")["val_loss"] == column("run", "val_loss")[-1] < before
    assert Path("run/best/tokenizer.json").read_bytes() == Path("base/tokenizer.json").read_bytes()
    shutil.rmtree("base")
    resume("run", "--steps 12")
    assert_matches_transformers("run/best", "A heron", 1e-4, capsys)


def test_fine_tuning_our_own_run_starts_from_its_weights_and_keeps_its_shape(trained, text):
    flags = "--init-from", trained, "--data", text, "--steps 2 --log-every 1"
    train_command.main(words(*flags, "--out run"))
    assert column("run", "train_loss")[0] < 0.5 * column(trained, "train_loss")[0]
    assert "has --dim 48, not 96" in refusal(train_command.main, words(*flags, "--dim 96"))
    assert "vocabulary" in refusal(train_command.main, words(*flags, "--vocab-size 999"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "llama3"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"head_dim": 64}, "self_attn"),
        ({"rope_parameters": {"type": "linear"}}, "linear"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [2]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "mistral", "max_position_embeddings": 8192}, "sliding_window = 4096"),
        ({"model_type": "qwen3", "use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"auto_map": {"AutoModelForCausalLM": "a.B"}}, "auto_map"),
        ({"hidden_act": "gelu_new"}, "gelu_new"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"tie_word_embeddings": True}, "lm_head"),
    ],
)
def test_what_is_not_computed_exactly_is_refused_by_name(published, change, named):
    path = Path(shutil.copytree(published, "model"), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert named in refusal(sample.main, ["model"])


def test_transformers_can_pad_a_batch_and_save_what_still_exports(trained):
    tokenizer = AutoTokenizer.from_pretrained(trained / "best")
    assert len({*map(len, tokenizer(["A heron counts", "A"], padding=True).input_ids)}) == 1
    tokenizer.save_pretrained("again")
    AutoModelForCausalLM.from_pretrained(trained / "best").save_pretrained("again")
    for model, folder in (trained, "first"), ("again", "second"):
        export.main(words(model, "--out", f"{folder}/a.gguf"))
    assert Path("first/a.gguf").read_bytes() == Path("second/a.gguf").read_bytes()
