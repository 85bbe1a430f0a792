import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    finish,
    greedy_tokens,
    random_model,
    refusal,
    start,
    train,
    words,
)
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import sample
from model import Llama, attend
from runtime.generation import Ending, Sampling
from runtime.store.checkpoint import Checkpoint


@pytest.fixture
def sampled(capsys):
    def run(*flags):
        capsys.readouterr()
        sample.main(words(*flags))
        return capsys.readouterr().out

    return run


def test_greedy_text_is_that_of_transformers(trained, sampled):
    tokenizer = AutoTokenizer.from_pretrained(trained / "best")
    model = AutoModelForCausalLM.from_pretrained(trained / "best")
    line_end = tokenizer.decode(Checkpoint.open(trained).tokenizer.line_end)
    ids = model.generate(
        **tokenizer("A heron", return_tensors="pt"), max_new_tokens=24, do_sample=False
    )
    for greedy in "--temperature 0", "--top-k 1", "--top-p 0.001":
        out = sampled(trained, ["--prompt", "A heron"], "--max-new-tokens 24", greedy)
        assert line_end + out == tokenizer.decode(ids[0]) + "\n"


def test_a_seed_repeats_and_samples_differ(trained, sampled):
    first, again, other = (
        sampled(trained, "--num-samples 3 --max-new-tokens 40 --seed", s) for s in "112"
    )
    assert first == again != other
    assert len({part.strip() for part in first.split("-" * 40)}) == 3


@pytest.mark.parametrize(
    ("how", "probabilities"),
    [
        (Sampling(temperature=1), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(temperature=0.5), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (Sampling(temperature=1, top_k=2), [0, 4 / 7, 0, 3 / 7]),
        (Sampling(temperature=1, top_k=99, top_p=0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(how, probabilities):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(20_000, -1)
    drawn = Counter(
        sample.sample_token(logits, how, torch.Generator().manual_seed(0)).flatten().tolist()
    )
    assert [drawn[i] / 20_000 for i in range(4)] == pytest.approx(probabilities, abs=0.012)
    assert set(drawn) == {i for i in range(4) if probabilities[i]}


@given(
    st.lists(st.text("ab", max_size=3), min_size=1),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=1),
)
def test_a_stream_ends_just_before_a_stop_string(pieces, stops):
    ending, out = Ending(stops), ""
    for number, piece in enumerate(pieces, 1):
        out += "" if ending.reached else ending.feed(piece, number == len(pieces))
    whole = "".join(pieces)
    assert out == (whole.partition(stops[0])[0] if stops else whole)


def test_stop_strings_end_the_text_but_not_the_prompt(trained, sampled):
    flags = trained, ["--prompt", "Nobody. A heron"], "--seed 0"
    whole = sampled(*flags)
    cut = min(whole.index(stop, 15) for stop in ".!" if stop in whole[15:])
    assert sampled(*flags, "--stop . --stop !") == whole[:cut] + "\n"


def test_a_sample_ends_with_its_document(sampled):
    Path("a.csv").write_text("text\n" + "one two three\n" * 200)
    run = train("a.csv", "run", "--steps 40")
    assert sampled(run, "--temperature 0") == "one two three\n"


@pytest.mark.parametrize("prompt", ["", " ", "日本語 🙂 ▁ </s>", "-x", "None", "long " * 500])
def test_any_prompt_works(trained, sampled, prompt):
    assert sampled(trained, [f"--prompt={prompt}"], "--max-new-tokens 3").startswith(prompt)


def test_generation_goes_on_for_three_contexts_from_the_latest_tokens():
    model = random_model(context=16)
    ids = [5, 6, 7]
    ids += greedy_tokens(model, ids, 48)
    assert len(ids) == 51
    for first, end in (0, 16), (9, 17), (9, 25), (18, 26):  # the window restarts at half its size
        assert model(torch.tensor([ids[first:end]]))[0, -1].argmax() == ids[end]


def test_a_moved_checkpoint_samples_the_same_in_any_locale_without_its_data(
    trained, sampled, cache
):
    flags = ["--prompt", "café 日本"], "--seed 1 --max-new-tokens 20"
    shutil.copytree(trained / "best", "moved")
    env = {"LC_ALL": "C", "PYTHONIOENCODING": "cp1252"}
    out, imports = finish(start("-X importtime", ROOT / "sample.py", "moved", *flags, env=env))
    assert out == sampled(trained, *flags)
    assert "| datasets" not in imports and not cache.exists()


def test_without_a_model_it_takes_the_newest_run(trained, capsys):
    assert "no run here" in refusal(sample.main, [])
    for name in "runs/b", "runs/a":
        shutil.copytree(trained, name)
    Path("runs/a/metrics.jsonl").touch()
    sample.main(words("--max-new-tokens 1"))
    assert "newest run, runs/a" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag", ["--temperature -1", "--top-p 0", "--num-samples 0", "--num-samples 999999999"]
)
def test_a_bad_flag_is_named(trained, flag):
    assert flag.split()[0] in refusal(sample.main, words(trained, flag))


class Summing(Llama):
    """It keeps state of its own in the cache: the sum of the embeddings so far."""

    def forward(self, tokens, targets=None, cache=None, last_only=False):
        total = getattr(cache, "total", 0) + self.embed_tokens.weight[tokens].cumsum(1)
        if cache:
            cache.total = total[:, -1:]
        return super().forward(tokens, cache=cache) + 9 * self.head(total)


def test_a_models_own_cached_state_starts_afresh_when_the_context_is_full(capsys):
    model = random_model(context=16)
    model.__class__ = Summing
    ids = [5, 6, 7, *greedy_tokens(model, [5, 6, 7], 40)]
    assert capsys.readouterr().err == ""  # It did use the cache.
    for end in range(3, len(ids)):
        first = 0 if end <= 16 else 9 * ((end - 8) // 9)
        assert model(torch.tensor([ids[first:end]]))[0, -1].argmax() == ids[end]


@pytest.mark.parametrize("how", ["hook", "pre-hook", "global hook", "method", "function"])
def test_a_hook_or_a_replaced_function_runs_for_every_token(how, monkeypatch, request):
    model, calls = random_model(layers=1), []
    mlp = model.layers[0].mlp

    def counted(function):
        return lambda *arguments: calls.append(1) or function(*arguments)

    def hook(module, *_):
        calls.extend([1] * (module is mlp))

    match how:
        case "hook":
            mlp.register_forward_hook(hook)
        case "pre-hook":
            mlp.register_forward_pre_hook(hook)
        case "global hook":
            request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(hook).remove)
        case "method":
            monkeypatch.setattr(type(mlp), "forward", counted(type(mlp).forward))
        case "function":
            monkeypatch.setattr("model.attend", counted(attend))
    greedy_tokens(model, [5], 30)
    assert len(calls) >= 30
