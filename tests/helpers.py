import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import train as train_command
from model import Llama, ModelConfig
from runtime.generation import Sampling
from runtime.job import Job
from sample import generate_tokens

ROOT = Path(__file__).resolve().parents[1]
TINY = (
    "--dim 48 --layers 2 --heads 6 --kv-heads 2 --context 32 --batch-size 8 --vocab-size 400 "
    "--device cpu --precision fp32 --log-every 1 --negatives 0"
)
LAUNCH = "-m accelerate.commands.launch"


def needs_hub(test):
    reason = "NANOGLU_TEST_HUB=1 downloads a 270 MB model"
    skip = pytest.mark.skipif(not os.environ.get("NANOGLU_TEST_HUB"), reason=reason)
    return pytest.mark.slow(skip(test))


def copy_project(name):
    left_out = shutil.ignore_patterns(
        ".*", "runs", "build", "tests", "*.egg-info", "__pycache__", "*.gguf"
    )
    return Path(shutil.copytree(ROOT, name, ignore=left_out)).absolute()


def prose(size, seed=0):
    """Sentences from a small grammar: text with something to learn."""
    rng = random.Random(seed)
    who = ["The miller", "A heron", "Our neighbour", "The old café owner", "Nobody", "Her cousin"]
    does = ["carries", "paints", "forgets", "counts", "borrows", "hides", "mends"]
    what = ["the ladder", "seven apples", "a blue kettle", "the letters", "his boat", "every key"]
    when = ["at dawn", "in March", "after supper", "twice a year", "without a word"]
    text = ""
    while len(text) < size:
        text += " ".join(map(rng.choice, (who, does, what, when))) + rng.choice(
            [". ", ".\n", "!\n"]
        )
    return text


def words(*parts):
    """A command line: strings are split at spaces, lists and paths are kept as they are."""
    lists = (p.split() if isinstance(p, str) else p if isinstance(p, list) else [p] for p in parts)
    return [str(word) for part in lists for word in part]


def train(text, out, *flags):
    data = [] if "--data" in words(*flags) else ["--data", Path(text)]
    train_command.main(words(TINY, data, "--out", Path(out), *flags))
    return Path(out)


def resume(run, *flags):
    train_command.main(words("--resume", Path(run), *flags))


def refusal(function, *arguments):
    """The one-line message with which a command exits."""
    with pytest.raises(SystemExit) as caught:
        function(*arguments)
    message = caught.value.code
    assert isinstance(message, str) and message.startswith("error: ") and "\n" not in message
    return message


@contextmanager
def before_each_step(function):
    """`function(step, seed)` is called as each step of any run begins."""
    micro_batches = Job.micro_batches

    def watched(job, batch, rows, step, seed):
        function(step, seed)
        return micro_batches(job, batch, rows, step, seed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Job, "micro_batches", watched)
        yield


def ctrl_c(at, seed=None, times=1):
    """Ctrl-C arrives during a step, of any run or of those with one seed."""

    def interrupt(step, its_seed):
        for _ in range(times if step == at and seed in (None, its_seed) else 0):
            signal.raise_signal(signal.SIGINT)

    return before_each_step(interrupt)


def start(*command, env=None, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    environment = os.environ | (env or {})
    return subprocess.Popen([sys.executable, *words(*command)], env=environment, **pipes | options)


def finish(process, succeeds=True):
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.terminate()
    assert (process.returncode == 0) == succeeds, err
    return out, err


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(processes=2):
    address = f"--master_addr 127.0.0.1 --master_port {free_port()}"
    return f"-m torch.distributed.run --nproc_per_node {processes} {address}"


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def log(run):
    path = Path(run, "metrics.jsonl")
    whole = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in whole]


def column(run, name):
    return [line[name] for line in log(run) if name in line]


def wait_for_step(run, step, process):
    deadline = time.monotonic() + 200
    while max(column(run, "step"), default=0) < step:
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_same_run(a, b):
    """The same weights and logged figures, bit for bit."""
    for name in "step", "train_loss", "val_loss", "grad_norm", "lr":
        assert column(a, name) == column(b, name), name
    for folder in "last", "best":
        ours, theirs = (load_file(Path(run, folder, "model.safetensors")) for run in (a, b))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def random_model(ffn="swiglu", **changes):
    """A model in which no weight is at its initial zero or one."""
    shape = {"vocab_size": 400, "dim": 96, "layers": 2, "heads": 6, "kv_heads": 2, "context": 80}
    model = Llama(ModelConfig(ffn=ffn, **shape | changes), seed=None)
    generator = torch.Generator().manual_seed(1)
    for _, weight in model.named_weights():
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_(1 + 0.2 * noise if weight.ndim == 1 else noise * weight.shape[1] ** -0.5)
    return model.eval()


def random_tokens(rows, length, vocab_size=400):
    return torch.randint(vocab_size, (rows, length), generator=torch.Generator().manual_seed(2))


def greedy_tokens(model, prompt, count):
    how = Sampling(temperature=0, max_new_tokens=count)
    return [row[0] for row in generate_tokens(model, torch.tensor([prompt]), how, how.generator())]
