"""This checkout beside another: a training step, peak memory and decoding. They take turns, so
that a noisy machine slows both alike.

python -m benchmarks.against OTHER_CHECKOUT [--precision fp32 or other flags of train.py]

A third process runs this checkout with docs/ideas/soft-cap.patch, to show what an edit costs.
"""

import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import describe_machine, table
from benchmarks.speed import REFERENCE
from data.messages import ROOT

TURNS = 15
SHAPES = {"default preset": ("", 6), "reference shape": (REFERENCE, 2)}  # flags, and steps a turn
# It uses only names that the docs show, so that it runs in any release.
WORKER = """
import json, os, sys, time, train
from benchmarks.measure import peak_megabytes

def turn(seconds):
    print(json.dumps([seconds, peak_megabytes()]), flush=True)
    return sys.stdin.readline().strip() or os._exit(0)

def on_step(step, figures):
    global began
    if step % int(sys.argv[1]) == 0:
        work = turn(time.perf_counter() - began)
        while work != "train":
            work = turn(decode(work))
        began = time.perf_counter()

def decode(work):
    import nanoglu, sample, torch, transformers
    from runtime.generation import Sampling
    model, how = nanoglu.Llama(settings.model_config()).eval(), Sampling(max_new_tokens=255)
    if work == "transformers":
        c = model.config
        shape = c.vocab_size, c.dim, c.width, c.layers, c.heads, c.kv_heads
        names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
        values = dict(zip([*names.split(), "num_key_value_heads"], shape))
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**values)).eval()
    prompt, start = torch.tensor([[1]]), time.perf_counter()
    if work == "transformers":
        flags = {"do_sample": True, "temperature": 0.8, "top_k": 0, "eos_token_id": None}
        model.generate(prompt, max_new_tokens=255, **flags)
    else:
        list(sample.generate_tokens(model, prompt, how, how.generator()))
    return time.perf_counter() - start

settings, began = train.read_options(sys.argv[2:])[0], time.perf_counter()
train.train(settings, on_step=on_step)
"""


def take_turn(worker: subprocess.Popen, work: str = "") -> list[float]:
    """Its seconds, and the worker's peak megabytes so far."""
    assert worker.stdin and worker.stdout
    if work:
        print(work, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


@contextmanager
def running(*command: object, cwd: Path = ROOT) -> Iterator[subprocess.Popen]:
    words, pipe = [sys.executable, "-c", *map(str, command)], subprocess.PIPE
    with subprocess.Popen(words, cwd=cwd, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def speeds(label: str, times: list[list[float]]) -> list[str]:
    """A row from each turn's seconds, the first of which are the baseline's."""
    cells = [label, f"{statistics.median(turn[0] for turn in times):.3f}"]
    for side in list(zip(*times, strict=True))[1:]:
        low, middle, high = statistics.quantiles(t[0] / s for t, s in zip(times, side, strict=True))
        cells.append(f"{middle:.2f} ({low:.2f} to {high:.2f})")
    return cells


def measure(name: str, checkouts: list[Path], flags: list[str]) -> Iterator[list[str]]:
    shape, steps = SHAPES[name]
    never = f"--steps 9999 --eval-every 9999 --save-every 9999 --log-every {steps} --compile off"
    with TemporaryDirectory() as folder, ExitStack() as stack:
        workers = []
        for number, checkout in enumerate(checkouts):
            words = [*shape.split(), *never.split(), *flags, f"--out={folder}/{number}"]
            subprocess.run(
                [sys.executable, checkout / "train.py", *words, "--prepare-only"],
                capture_output=True,
                check=True,
            )
            workers.append(stack.enter_context(running(WORKER, steps, *words, cwd=checkout)))
            take_turn(workers[-1])
        turns = [[take_turn(worker, "train") for worker in workers] for _ in range(2 + TURNS)][2:]
        yield speeds(f"{name}: a step", [[seconds / steps for seconds, _ in t] for t in turns])
        first, *others = (megabytes for _, megabytes in turns[-1])
        yield [f"{name}: peak MB", f"{first:,.0f}", *(f"{mb / first:.2f} times" for mb in others)]
        busy = []
        for _ in range(5):
            alone = take_turn(workers[1], "train")[0]
            with running("while True: pass"):
                busy.append(
                    [alone / steps, *(take_turn(w, "train")[0] / steps for w in workers[1:])]
                )
        yield speeds(f"{name}: beside a busy process, against ours alone", busy)
        if shape:
            works = [(workers[0], "transformers"), *((worker, "decode") for worker in workers)]
            times = [[take_turn(*work)[0] for work in works] for _ in range(2 + TURNS)][2:]
            yield speeds("decoding 255 tokens", [turn[1:] for turn in times])
            yield speeds("decoding, against transformers", [[t[0], *t[2:]] for t in times])


def main() -> None:
    other, *flags = sys.argv[1:]
    rows = [["", "baseline, s", "speed here (quartiles)", "with an edited forward pass"]]
    with TemporaryDirectory() as folder:
        left_out = shutil.ignore_patterns(".*", "runs", "tests", "build")
        edited = Path(shutil.copytree(ROOT, Path(folder, "edited"), ignore=left_out))
        subprocess.run(["git", "apply", "docs/ideas/soft-cap.patch"], cwd=edited, check=True)
        for name in SHAPES:
            rows += measure(name, [Path(other).resolve(), ROOT, edited], flags)
    print(f"{describe_machine()}\n\n{table(*rows)}")


if __name__ == "__main__":
    main()
