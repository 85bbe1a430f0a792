"""The GPU paths: `python -m pytest tests/test_cuda.py`. They need no `datasets`."""

import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    column,
    finish,
    random_model,
    random_tokens,
    resume,
    start,
    torchrun,
    train,
    words,
)

import sample
from model import KVCache

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize(
    "flags",
    ["--precision fp32", "--precision bf16", "--precision fp16", "--precision auto --compile on"],
)
def test_it_learns_as_on_the_cpu(text, optimizer, flags):
    common = f"--steps 120 --optimizer {optimizer}"
    gpu, cpu = train(text, "gpu", common, "--device cuda", flags), train(text, "cpu", common)
    assert column(gpu, "train_loss")[0] == pytest.approx(column(cpu, "train_loss")[0], abs=0.02)
    assert column(gpu, "val_loss")[-1] == pytest.approx(column(cpu, "val_loss")[-1], rel=0.1)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_it_resumes_on_the_gpu_and_then_on_the_cpu(text, precision):
    flags = f"--device cuda --precision {precision} --warmup 0 --decay 0"
    whole, run = train(text, "whole", flags, "--steps 20"), train(text, "run", flags, "--steps 10")
    resume(run, "--steps 20")
    assert column(run, "train_loss") == pytest.approx(column(whole, "train_loss"), rel=0.02)
    resume(run, "--steps 22 --device cpu")
    assert column(run, "step") == list(range(1, 23))


def test_nccl_on_every_gpu_matches_one_process(text):
    gpus = torch.cuda.device_count()
    flags = f"--device cuda --steps 20 --optimizer adamw --batch-size {4 * gpus}"
    finish(start(torchrun(gpus), ROOT / "train.py", TINY, "--data", text, flags, "--out all"))
    one = train(text, "one", flags)
    assert column("all", "train_loss") == pytest.approx(column(one, "train_loss"), abs=1e-3)


@torch.no_grad()
def test_cached_logits_equal_the_cpus():
    model, tokens = random_model(), random_tokens(2, 40)
    expected, cache = model(tokens), KVCache(model.config, 2, 40, torch.device("cuda"))
    pieces = [model.cuda()(part.cuda(), cache=cache) for part in tokens.split([20, 1, 18, 1], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1).cpu(), expected, atol=1e-3, rtol=0)


def test_greedy_text_equals_the_cpus(trained, capsys):
    for device in "cpu", "cuda":
        sample.main(words(trained, "--temperature 0 --max-new-tokens 20 --device", device))
    out = capsys.readouterr().out
    assert out[: len(out) // 2] * 2 == out
