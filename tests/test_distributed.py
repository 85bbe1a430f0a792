"""Real jobs of two processes, on the CPU with gloo."""

import json
import signal
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import psutil
import pytest
from helpers import (
    LAUNCH,
    ROOT,
    TINY,
    assert_same_run,
    column,
    finish,
    free_port,
    resume,
    serving,
    start,
    torchrun,
    train,
    wait_for_step,
)

from common.messages import UserError
from configs.settings import Settings
from runtime import memory
from runtime.store.checkpoint import Checkpoint
from runtime.store.folder import saved_step

TRAIN = ROOT / "train.py"
EXACT = "--steps 20 --optimizer adamw --val-bytes 60"  # a single held-out window


def assert_close_runs(a, b):
    assert column(a, "step") == column(b, "step") and column(a, "lr") == column(b, "lr")
    for name in "train_loss", "val_loss":
        assert column(a, name) == pytest.approx(column(b, name), abs=1e-4)


@pytest.mark.slow
def test_one_process_accumulation_and_two_processes_agree_and_sync_once_a_step(text):
    one = train(text, "one", EXACT)
    assert_close_runs(one, train(text, "accumulated", EXACT, "--micro-batch-size 2"))
    Path("counting.py").write_text(
        "import train\n"
        "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook\n"
        "def hook(group, bucket):\n"
        "    print('<sync>', flush=True)\n"
        "    return allreduce_hook(group, bucket)\n"
        "wrap = train.Job.wrap\n"
        "def counting(*arguments):\n"
        "    model, optimizer = wrap(*arguments)\n"
        "    model.register_comm_hook(None, hook)\n"
        "    return model, optimizer\n"
        "train.Job.wrap = counting\n"
        "train.main()\n"
    )
    flags = TINY, "--data", text, EXACT, "--micro-batch-size 2 --out two"
    out, err = finish(start(torchrun(), "counting.py", *flags, env={"PYTHONPATH": str(ROOT)}))
    assert_close_runs(one, "two")
    assert out.count("<sync>") == 2 * 20 and err.count("2 processes") == 1


@pytest.mark.slow
def test_two_machines_with_their_own_caches_outwait_a_slow_preparation(text):
    requests = []

    class SlowTheSecondTime(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            time.sleep(9 * (len(requests) == 2))
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + text.read_bytes())

    # The job forms with the usual patience. From then on, a step may take only 6 seconds.
    Path("hasty.py").write_text(
        "import datetime, train, torch.distributed as dist\n"
        "from runtime import job\n"
        "groups = job.side_groups\n"
        "def hasty():\n"
        "    made = groups()\n"
        "    for group in dist.group.WORLD, made['step']:\n"
        "        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=6), group)\n"
        "    return made\n"
        "job.side_groups = hasty\n"
        "train.main()\n"
    )
    address = f"--main_process_ip 127.0.0.1 --main_process_port {free_port()}"
    with serving(SlowTheSecondTime) as url:
        machines = [
            start(
                LAUNCH,
                f"--multi_gpu --num_machines 2 --num_processes 2 --machine_rank {rank} {address}",
                f"hasty.py {TINY} {EXACT} --data {url}/a.txt --out two",
                env={"NANOGLU_CACHE": f"cache{rank}", "PYTHONPATH": str(ROOT)},
            )
            for rank in range(2)
        ]
        for launcher in machines:
            finish(launcher)
    assert len(requests) == 2
    assert_close_runs(train(text, "one", EXACT), "two")


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_both_and_the_resume_is_bit_identical(text):
    flags = (
        TRAIN,
        TINY,
        "--data",
        text,
        "--steps 100 --layers 1 --context 8 --val-bytes 300 --dropout 0.1 --precision bf16",
    )
    finish(start(torchrun(), *flags, "--out whole"))
    process = start(torchrun(), *flags, "--out run")
    wait_for_step("run", 5, process)
    psutil.Process(process.pid).children()[-1].send_signal(signal.SIGTERM)
    _, err = finish(process, succeeds=False)
    assert "--resume run" in err and 5 <= saved_step(Path("run")) < 100
    finish(start(torchrun(), TRAIN, "--resume run"))
    assert_same_run("whole", "run")
    resume("run", "--steps 102")  # on one process
    assert column("run", "step") == list(range(1, 103))


@pytest.mark.slow
def test_a_compiled_bf16_job_leaves_a_plain_tied_checkpoint(text):
    # Larger than DDP's first bucket of 1 MB, so that torch.compile splits the graph there.
    flags = "--steps 8 --layers 1 --dim 192 --precision bf16 --micro-batch-size 2 --optimizer adamw"
    command = torchrun(), TRAIN, TINY, "--data", text, flags, "--compile on --out two"
    _, err = finish(start(*command, env={"TORCH_LOGS": "ddp_graphs"}))
    assert "submod_1" in err and "broadcast_buffers" not in err
    model = Checkpoint.open("two").load()
    assert (
        model.lm_head is None
        and json.loads(Path("two/best/config.json").read_text())["tie_word_embeddings"]
    )
    eager = train(text, "one", flags)
    assert column("two", "train_loss") == pytest.approx(column(eager, "train_loss"), rel=0.03)


def ranks(*flags, extra=((), ()), script=TRAIN, env=()):
    """Two ranks with no launcher, which would otherwise end the survivor itself."""
    env = dict(env) | {
        "PYTHONPATH": str(ROOT),
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    return [
        start(
            script,
            TINY,
            *flags,
            *extra[rank],
            env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(2)
    ]


@pytest.mark.slow
def test_when_one_rank_dies_the_other_ends(text):
    first, second = ranks("--data", text, "--steps 99999 --compile off --out run")
    wait_for_step("run", 2, first)
    second.kill()
    finish(second, succeeds=False)
    finish(first, succeeds=False)


@pytest.mark.slow
def test_a_bug_in_one_rank_ends_both_without_the_teardown_in_which_nccl_blocks(text):
    Path("buggy.py").write_text(
        "import time, torch, train\n"
        "torch.distributed.destroy_process_group = lambda: time.sleep(999)\n"
        "train.schedule = lambda step, _: 1 / (step + torch.distributed.get_rank() < 4)\n"
        "train.main()\n"
    )
    errors = [finish(p, succeeds=False)[1] for p in ranks("--data", text, script="buggy.py")]
    assert "ZeroDivisionError" in errors[1]


@pytest.mark.slow
def test_an_interface_that_leads_nowhere_is_named_at_once(text):
    for process in ranks("--data", text, env={"GLOO_SOCKET_IFNAME": "nowhere"}):
        _, err = finish(process, succeeds=False)
        assert "set GLOO_SOCKET_IFNAME" in err and "Traceback" not in err


@pytest.mark.slow
def test_a_rank_that_starts_late_is_waited_for(text):
    Path("late.py").write_text(
        "import datetime, os, time, train\n"
        "from runtime import job\n"
        "job.CONNECT_TIMEOUT, groups = datetime.timedelta(seconds=3), job.side_groups\n"
        "# The default group has formed by then, as a lazy one of NCCL would seem to have.\n"
        "job.side_groups = lambda: time.sleep(10 * int(os.environ['RANK'])) or groups()\n"
        "train.main()\n"
    )
    for process in ranks("--data", text, "--steps 1 --out run", script="late.py"):
        finish(process)
    assert saved_step(Path("run")) == 1


SCALED = """
import os, torch, train
class Scaled(train.Job):  # accelerate scales only on GPUs; the rest is as it is there
    def __init__(self, device, precision):
        super().__init__(device, precision)
        self.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**23, growth_interval=4)
        self.accelerator.unscale_gradients = lambda: self.accelerator.scaler.unscale_(
            self.accelerator._optimizers[0].optimizer
        )
    def wrap(self, model, *others):
        wrapped, optimizer = super().wrap(model, *others)
        wrapped.forward = torch.autocast("cpu", torch.float16)(wrapped.forward)
        before[:] = (p.clone() for p in model.parameters())
        return wrapped, optimizer
after_step, before = train.after_step, []
def watched(run, loss, norm, *others):
    moved = any((a != b).any() for a, b in zip(before, run.model.parameters()))
    assert moved == bool(norm.isfinite())
    before[:] = (p.clone() for p in run.model.parameters())
    after_step(run, loss, norm, *others)
train.Job, train.after_step = Scaled, watched
train.main()
"""


@pytest.mark.slow
def test_under_fp16_an_overflow_skips_the_whole_update_and_the_scale_resumes(text):
    Path("scaled.py").write_text(SCALED)
    flags = TINY, "--data", text, "--layers 1 --micro-batch-size 2 --warmup 0 --decay 0 --steps"
    for arguments in (
        (*flags, "16 --out whole"),
        (*flags, "9 --out run"),
        ["--resume run --steps 16"],
    ):
        finish(start(torchrun(), "scaled.py", *arguments, env={"PYTHONPATH": str(ROOT)}))
    norms = column("whole", "grad_norm")
    assert None in norms[:9] and any(norms[:9]) and column("run", "grad_norm") == norms


@pytest.mark.slow
def test_one_ranks_mistake_is_every_ranks_message(text):
    for process in ranks("--out run --data", extra=(["missing.txt"], [text])):
        _, err = finish(process, succeeds=False)
        assert "missing.txt: no such file" in err and "Traceback" not in err


@pytest.mark.slow
def test_a_launch_that_formed_no_job_is_an_error(text):
    process = start(LAUNCH, "--cpu --num_processes 2", TRAIN, TINY, "--data", text)
    assert "did not form one job" in finish(process, succeeds=False)[1]


def test_a_batch_that_does_not_divide_gets_values_that_do():
    settings = Settings(batch_size=16, device="cpu")
    with pytest.raises(UserError, match="it can be 15, 18"):
        memory.micro_batch_size(settings, settings.model_config(), 3)
