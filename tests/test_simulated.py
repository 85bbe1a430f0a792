"""The 124M preset as one of eight processes, on fake tensors and a fake group: no GPU is needed.

A fake tensor has a shape and no values, so any line that would wait for a GPU's result raises.
"""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

import train
from configs.settings import Settings, read_preset
from model import Llama
from nanoglu.api import _leaving_no_trace
from runtime import machine, memory
from runtime.flops import count_without_weights
from runtime.job import Job
from runtime.optimizer import make_optimizer

PRESET = Settings(**read_preset("gpu-124m"), device="cuda", precision="bf16", compile="off")
PARAMETERS = 123_587_328


def test_its_flops_are_the_formulas():
    formula = 6 * PARAMETERS + 12 * 12 * 768 * 1024
    assert count_without_weights(PRESET) == pytest.approx(formula, rel=0.001)


def test_an_eager_step_reads_no_value_and_its_memory_is_within_the_estimate(monkeypatch):
    monkeypatch.setattr("model._scaled_dot_product_attention", F.scaled_dot_product_attention)
    fixed, each = memory.memory_needed(PRESET, PRESET.model_config())
    with FakeTensorMode():
        model, ids = Llama(PRESET.model_config(), None), torch.zeros(32, 1024, dtype=torch.long)
        optimizer, tracker = make_optimizer(model, PRESET), MemTracker()
        tracker.track_external(model, optimizer)
        with tracker:
            with machine.autocast("cpu", "bf16"):
                loss = model(ids, ids)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    (peak,) = (kinds["Total"] for kinds in tracker.get_tracker_snapshot("peak").values())
    assert peak <= fixed + 32 * each <= 1.25 * peak


@pytest.mark.parametrize(("gigabytes", "rows"), [(79, 64), (15, 16), (7.6, 8)])
def test_a_compiled_run_takes_the_rows_that_fit_a_card(monkeypatch, gigabytes, rows):
    monkeypatch.setattr(memory, "memory_size", lambda device: gigabytes * 2**30)
    assert memory.micro_batch_size(replace(PRESET, compile="on"), PRESET.model_config(), 8) == rows


@pytest.fixture
def one_of_eight(monkeypatch):
    for name, value in {"WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 8, "RANK": 0, "LOCAL_RANK": 0}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("runtime.job.side_groups", lambda: {"step": None, "setup": None})
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    with _leaving_no_trace():
        yield Job("cpu", "fp32")
    dist.destroy_process_group()


def test_a_step_of_several_micro_batches_reduces_each_gradient_once(one_of_eight):
    job, reduced = one_of_eight, []
    model = Llama(PRESET.model_config(dim=48, ffn_dim=128))
    forward, _ = job.wrap(model, make_optimizer(model, PRESET))

    def count(state, bucket):
        reduced.append(bucket.buffer().numel())
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    forward.register_comm_hook(None, count)
    assert job.own_rows(PRESET.batch_size) == slice(0, 64)
    for inputs, targets, _ in job.micro_batches(np.zeros((2, 4, 8), np.int64), 1, 1, 0):
        forward(inputs, targets).backward()
    assert sum(reduced) == sum(parameter.numel() for parameter in model.parameters())


def test_the_loop_reads_the_models_values_only_where_it_logs(text):
    reads, item = [], torch.Tensor.item

    def watched(tensor):
        if tensor.dtype != torch.float64:  # Those are the job's own sums, on the host.
            reads.append(tensor)
        return item(tensor)

    counts = []
    flags = "--dim 16 --layers 1 --vocab-size 400 --steps 5 --log-every 4 --eval-every 9".split()  # noqa: SIM905
    settings, _ = train.read_options([*flags, "--data", str(text), "--device", "cpu"])
    with (
        patch.object(torch.Tensor, "item", watched),
        patch.object(torch.Tensor, "__float__", watched),
    ):
        train.train(settings, on_step=lambda *_: counts.append(len(reads)))
    assert counts[0] == counts[1] == counts[2] < counts[3]


@pytest.mark.parametrize("theirs", ["none", "ieee"])
def test_tf32_leaves_both_of_torchs_switches_working_and_a_callers_choice_alone(theirs):
    matmul = torch.backends.cuda.matmul
    matmul.fp32_precision = theirs
    with _leaving_no_trace():
        machine.tune_process("cuda")
        assert torch.get_float32_matmul_precision() == ("high" if theirs == "none" else "highest")
    assert (matmul.fp32_precision, torch.get_float32_matmul_precision()) == (theirs, "highest")
    matmul.fp32_precision = "none"


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA L4", 121e12),
        ("NVIDIA L40S", 362e12),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_cards_peak_is_known_by_its_whole_name(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: name)
    assert machine.peak_flops("cuda") == peak
