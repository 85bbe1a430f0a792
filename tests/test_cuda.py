"""The GPU paths, as `make gpu-check` runs them. They need neither `datasets` nor the network.

NANOGLU_TEST_DEVICE can be mps, or cpu to run the same code without a GPU.
"""

import os
from pathlib import Path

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

import nanoglu
import sample
import train as train_command
from model import KVCache
from runtime import machine
from runtime.store.folder import saved_step

DEVICE = os.environ.get("NANOGLU_TEST_DEVICE", "cuda")
pytestmark = [pytest.mark.cuda] if DEVICE == "cuda" else []
PATH = {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
NOT_MPS = pytest.mark.skipif(DEVICE == "mps", reason="MPS has no DDP, and runs eagerly")
FP16 = pytest.param("fp16", marks=pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU"))


@pytest.fixture
def seen(monkeypatch):
    """The device of the weights, and the type of an FFN's output, for each run in turn."""
    found, watch = [], train_command.watch

    def watched(run, on_step):
        model, kinds = run.model, []
        hook = model.layers[0].mlp.register_forward_hook(lambda *a: kinds.append(a[2].dtype))
        train_command.evaluate(run, 1)
        hook.remove()
        found.append((model.norm.weight.device.type, kinds[0]))
        return watch(run, on_step)

    monkeypatch.setattr(train_command, "watch", watched)
    return found


@pytest.mark.parametrize(
    ("precision", "flags"),
    [
        ("fp32", ""),
        ("bf16", ""),
        ("bf16", "--optimizer adamw"),
        pytest.param("fp16", "", marks=FP16.marks),
        ("auto", "--negatives 16 --embed-init 4.5"),
        ("auto", "--context 160"),
        pytest.param("auto", "--compile on --negatives 16", marks=NOT_MPS),
    ],
)
def test_it_learns_as_on_the_cpu(text, precision, flags, seen):
    common = "--steps 40 --layers 1", flags
    there = train(text, "there", *common, "--device", DEVICE, "--precision", precision)
    cpu = train(text, "cpu", *common, "--compile off")
    dtype = machine.DTYPES[machine.choose_precision(precision, DEVICE)]
    assert seen == [(DEVICE, dtype), ("cpu", torch.float32)]
    assert column(there, "train_loss")[0] == pytest.approx(column(cpu, "train_loss")[0], abs=0.02)
    assert column(there, "val_loss")[-1] == pytest.approx(column(cpu, "val_loss")[-1], rel=0.1)


@pytest.mark.parametrize("precision", ["bf16", FP16])
def test_it_resumes_there_and_then_on_the_cpu(text, precision, seen):
    flags = f"--device {DEVICE} --precision {precision} --warmup 0 --decay 0"
    whole, run = train(text, "whole", flags, "--steps 20"), train(text, "run", flags, "--steps 10")
    resume(run, "--steps 20")
    assert column(run, "train_loss") == pytest.approx(column(whole, "train_loss"), rel=0.02)
    resume(run, "--steps 22 --device cpu")
    assert column(run, "step") == list(range(1, 23))
    assert [device for device, _ in seen] == [DEVICE] * 3 + ["cpu"]


@NOT_MPS
def test_the_large_presets_way_of_training_works_and_resumes(text):
    """DDP, torch.compile, bf16, Muon and accumulation, all together."""
    processes = torch.cuda.device_count() if DEVICE == "cuda" else 2
    flags = (
        f"--device {DEVICE} --precision bf16 --layers 1 --dim 192 --warmup 0 --decay 0 "
        f"--batch-size {4 * processes} --micro-batch-size 2 --save-every 2"
    )
    first = TINY, "--data", text, flags, "--compile on --steps 5 --out run"
    for arguments in first, ["--resume run --steps 10"]:
        finish(start(torchrun(processes), ROOT / "train.py", *arguments))
    eager = train(text, "eager", flags, "--steps 10")
    assert saved_step(Path("run")) == 10
    assert column("run", "train_loss") == pytest.approx(column(eager, "train_loss"), rel=0.03)


class Convolved(nanoglu.Llama):
    def __init__(self, config, seed=0):
        super().__init__(config, seed)
        self.conv = torch.nn.Conv1d(config.dim, config.dim, 4, padding=3)
        self.norm.register_forward_pre_hook(lambda _, x: self.conv(x[0].mT)[..., :-3].mT.float())


def test_an_edited_model_with_a_convolution_opens_on_either_device(text):
    shape = {"dim": 256, "layers": 1, "vocab_size": 400, "batch_size": 2}
    run = nanoglu.fit(data=text, model=Convolved, steps=3, device=DEVICE, **shape)
    for device in DEVICE, "cpu":
        assert nanoglu.load(run, model=Convolved, device=device).generate("A", 3).startswith("A")


def test_only_the_cpu_trains_in_deterministic_mode(text):
    torch.use_deterministic_algorithms(False)
    for number, device in enumerate(["cpu", DEVICE]):
        train(text, f"run{number}", "--steps 1 --device", device)
        assert torch.are_deterministic_algorithms_enabled() == (device == "cpu")


@NOT_MPS
def test_a_process_on_every_gpu_matches_one_process(text):
    processes, backend = (torch.cuda.device_count(), "nccl") if DEVICE == "cuda" else (2, "gloo")
    backend = backend if torch.distributed.is_nccl_available() else "gloo"
    flags = f"--device {DEVICE} --steps 20 --optimizer adamw --batch-size {4 * processes}"
    with open("watched.py", "w") as script:
        script.write(
            "import torch, train\n"
            "watch = train.watch\n"
            "def watched(run, on_step):\n"
            "    device = run.model.norm.weight.device\n"
            "    print(f'<{device} {torch.distributed.get_backend()}>', flush=True)\n"
            "    return watch(run, on_step)\n"
            "train.watch = watched\n"
            "train.main()\n"
        )
    job = start(
        torchrun(processes), "watched.py", TINY, "--data", text, flags, "--out all", env=PATH
    )
    out, _ = finish(job)
    places = [f"cuda:{n}" for n in range(processes)] if DEVICE == "cuda" else ["cpu"]
    assert all(f"<{place} {backend}>" in out for place in places)
    one = train(text, "one", flags)
    assert column("all", "train_loss") == pytest.approx(column(one, "train_loss"), abs=5e-3)


@torch.no_grad()
def test_cached_logits_equal_the_cpus():
    torch.set_float32_matmul_precision("highest")  # training leaves TF32 on
    model, tokens = random_model(), random_tokens(2, 40)
    expected, cache = model(tokens), KVCache(model.config, 2, 40, torch.device(DEVICE))
    parts = tokens.to(DEVICE).split([20, 1, 18, 1], 1)
    logits = torch.cat([model.to(DEVICE)(part, cache=cache) for part in parts], 1)
    assert logits.device.type == DEVICE
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-3, rtol=0)


def test_greedy_text_equals_the_cpus(trained, capsys, monkeypatch):
    torch.set_float32_matmul_precision("highest")
    devices, show = [], sample.stream

    def watched(model, *arguments):
        devices.append(model.norm.weight.device.type)
        return show(model, *arguments)

    monkeypatch.setattr(sample, "stream", watched)
    for device in "cpu", DEVICE:
        sample.main(words(trained, "--temperature 0 --max-new-tokens 20 --device", device))
    out = capsys.readouterr().out
    assert devices == ["cpu", DEVICE] and out[: len(out) // 2] * 2 == out
