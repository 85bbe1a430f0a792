"""One report that shows whether a GPU works, and how well: `make gpu-check`."""

import itertools
import json
import math
import os
import platform
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
import torch.distributed as dist

from benchmarks.measure import table
from common.messages import ROOT, UserError, command, note
from configs.flags import parse
from configs.settings import Device, Settings
from runtime import machine, memory
from runtime.flops import estimate_flops
from runtime.job import side_groups
from runtime.store.architectures import NAMES
from runtime.store.folder import read_record
from runtime.store.options import choose_settings, parse_given
from runtime.store.provenance import describe_machine
from train import train

SMALL = "--dim 48 --layers 1 --context 32 --batch-size 4 --vocab-size 400 --max-bytes 100000"
# The seconds after the start by which each part must end, so that time left over is passed on.
PARTS = {"tests": 240, "ours": 380, "theirs": 470, "all": 600}
TIMED = {"cuda": 8, "mps": 8, "cpu": 1}  # seconds of steps
# What the profiler records when the host waits for a result.
WAITS = {"cudaStreamSynchronize", "cudaEventSynchronize"}


@dataclass(frozen=True)
class Flags:
    """Run the GPU tests and profile the 124M model beside transformers, within ten minutes."""

    device: Device = "auto"
    """auto takes CUDA or MPS. cpu runs the same code at a small size."""
    out: Path = Path("runs/gpu-check.md")
    """Where the report goes."""


def plan(device: str, run: Path) -> Settings:
    """The 124M preset on the default text. A small card takes what it fits at a time as a step."""
    flags = f"--config gpu-124m --device {device} --log-every 999"
    if device == "cpu":
        flags += f" {SMALL}"
    if device != "mps":
        flags += " --compile on"
    settings, _ = choose_settings(parse_given([*flags.split(), "--out", str(run)]) | {"data": ()})
    rows = memory.micro_batch_size(settings, settings.model_config(), 1)
    batch_size = settings.batch_size if (machine.peak_flops(device) or 0) > 3e14 else rows
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    rows = min(rows, math.ceil(batch_size / processes))
    batch_size = math.ceil(batch_size / processes / rows) * processes * rows
    return replace(settings, batch_size=batch_size, micro_batch_size=rows)


class Clock:
    """It times steps for some seconds, after the first ones, and then ends their loop."""

    def __init__(self, settings: Settings):
        self.settings, self.start, self.figures = settings, 0.0, dict[str, Any]()

    def __call__(self, step: int, first: int = 3) -> None:
        settings, now = self.settings, time.perf_counter()
        is_over = torch.tensor([now > self.start + TIMED[settings.device]], dtype=torch.int32)
        if dist.is_initialized():  # All processes must end at the same step.
            dist.all_reduce(is_over, group=side_groups()["step"])
        if step == first or (step > first + 1 and is_over):
            torch.get_device_module(settings.device).synchronize()
            took, self.start = time.perf_counter() - self.start, time.perf_counter()
            if step > first:
                speed = (step - first) * settings.batch_size * settings.context / took
                peak = torch.cuda.max_memory_allocated() if settings.device == "cuda" else 0
                self.figures = {"tokens_per_s": speed, "peak_mb": peak / 1e6}
                raise StopIteration


def ours(run: Path, device: str) -> dict[str, Any]:
    """A real run, whose third step is profiled."""
    from torch._dynamo.utils import counters

    clock, profiler, graphs = Clock(settings := plan(device, run)), torch.profiler.profile(), []

    def on_step(step: int, figures: object) -> None:
        graphs.append(counters["stats"]["unique_graphs"])
        if step == 2:
            profiler.start()
        if step == 3:
            profiler.stop()
        clock(step)

    with suppress(StopIteration):
        train(replace(settings, steps=10**6, eval_every=10**6, save_every=10**6), on_step=on_step)
    events, on_cuda = list(profiler.key_averages()), device == "cuda"
    costs = {
        event.key: event.self_device_time_total if on_cuda else event.self_cpu_time_total
        for event in events
        if (event.device_type.name == "CUDA") == on_cuda and not event.is_user_annotation
    }
    fused = (e.key for e in events if re.match(r"aten::_scaled_dot_product_\w+", e.key))
    costliest, whole = sorted(costs, key=costs.__getitem__)[::-1][:10], sum(costs.values()) or 1
    record = read_record(run)
    return clock.figures | {
        "flops_per_token": record["flops_per_token"],
        "parameters": f"{record['parameters']:,}",
        "batch": f"{settings.batch_size} sequences, {settings.micro_batch_size} at a time",
        "attention": ", ".join(sorted(fused)) or "no fused kernel",
        "graph breaks": sum(counters["graph_break"].values()),
        "recompilations": graphs[-1] - graphs[0],
        "host synchronisations a step": sum(e.count for e in events if e.key in WAITS),
        "kernels": [(name[:90], costs[name] / whole) for name in costliest],
    }


def theirs(run: Path, device: str) -> dict[str, Any]:
    """The same shape and batch under the step of transformers' Trainer."""
    import transformers

    clock, config = Clock(settings := plan(device, run)), settings.model_config()
    shape = {name: getattr(config, ours) for ours, name in NAMES.items()}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)).to(device)
    forward = torch.compile(model) if settings.compile == "on" else model
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.randint(config.vocab_size, (settings.batch_size, config.context), device=device)
    with suppress(StopIteration):
        for step in itertools.count(1):
            for part in ids.split(settings.micro_batch_size):
                with machine.autocast(device, settings.precision):
                    loss = forward(input_ids=part, labels=part, use_cache=False).loss
                loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            clock(step)
    return clock.figures | {"flops_per_token": estimate_flops(config)}


def count_gpus(device: str) -> int:
    return torch.cuda.device_count() if device == "cuda" else 0


def processes_for(device: str) -> int:
    return 2 if device == "cpu" else count_gpus(device)


def measure(part: str, device: str, run: str) -> None:
    """What a part's process does."""
    figures = (theirs if part == "theirs" else ours)(Path(run), device)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(figures), flush=True)
    if part == "all":
        dist.barrier(side_groups()["step"])
        os._exit(0)  # NCCL can block in its teardown.


def untested(device: str) -> list[str]:
    gpus = count_gpus(device)
    gaps = {
        "DDP and NCCL between GPUs, which need two of them": gpus < 2,
        "any GPU, since this ran on the CPU": device == "cpu",
        "torch.compile, the GPU's kernels and its peak memory": device == "mps",
        "MFU, since this device's peak is not known": not machine.peak_flops(device),
    }
    return [f"not tested: {gap}" for gap, applies in gaps.items() if applies]


def run_part(part: str, device: str, folder: Path, seconds: float) -> tuple[bool, str]:
    """In a process of its own, so that a crash or a hang still leaves a report."""
    call = "import sys; from benchmarks import gpu_check; gpu_check.measure(*sys.argv[1:])"
    arguments = ["-c", call, part, device, str(folder / f"run-{part}")]
    if part == "all":
        launcher = f"-m torch.distributed.run --standalone --nproc_per_node {processes_for(device)}"
        arguments = [*launcher.split(), "--no-python", sys.executable, *arguments]
    if part == "tests":
        arguments = [
            "-m",
            "pytest",
            "-q",
            "-rpfEs",
            "--tb=short",
            "--disable-warnings",
            "tests/test_cuda.py",
        ]
    variables = {"NANOGLU_TEST_DEVICE": device, "NANOGLU_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}
    with (folder / part).open("w+", errors="replace") as log:
        process = psutil.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | variables,
            stdout=log,
            stderr=log,
        )
        try:
            code = process.wait(max(seconds, 1))
        except psutil.TimeoutExpired:
            for each in *process.children(recursive=True), process:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            code = None
        log.seek(0)
        return code == 0, log.read() + ("" if code is not None else "\nIt ran out of time.")


def describe(outputs: dict[str, tuple[bool, str]], device: str) -> list[str]:
    rows, sections = {}, []
    for part, (worked, output) in outputs.items():
        if worked and part != "tests":
            rows[part] = json.loads(re.findall(r'^\{"tokens_per_s.*', output, re.MULTILINE)[-1])
        else:
            sections.append(
                f"{part}: {'passed' if worked else 'FAILED'}\n\n{output.strip()[-6000:]}"
            )
    peak, processes, lines = machine.peak_flops(device), processes_for(device), []
    names = {"ours": "nanoglu, Muon", "theirs": "transformers, AdamW"}
    names["all"] = f"nanoglu, {processes} processes"
    for part, row in rows.items():
        flops = row["tokens_per_s"] * row["flops_per_token"] / (processes if part == "all" else 1)
        mfu = f"{flops / peak:.1%}" if peak else "unknown peak"
        megabytes = f"{row['peak_mb']:,.0f}" if row["peak_mb"] else ""
        lines.append([names[part], f"{row['tokens_per_s']:,.0f}", mfu, megabytes])
    sections.append(table(["training", "tokens a second", "MFU", "peak MB"], *lines))
    if our := rows.get("ours"):
        findings = "parameters", "batch", "attention", "graph breaks", "recompilations"
        said = [f"{name}: {our[name]}" for name in (*findings, "host synchronisations a step")]
        if "theirs" in rows:
            ratio = our["tokens_per_s"] / rows["theirs"]["tokens_per_s"]
            said.append(f"speed: {ratio:.2f} times that of transformers")
        if "all" in rows:
            ratio = rows["all"]["tokens_per_s"] / our["tokens_per_s"]
            said.append(f"{processes} processes: {ratio:.2f} times the speed of one")
        kernels = ([name, f"{share:.1%}"] for name, share in our["kernels"])
        sections += ["\n".join(said), table(["the costliest kernels", "of the time"], *kernels)]
    return sections


@command
def main(argv: list[str]) -> None:
    start, flags = time.monotonic(), parse(Flags, argv)
    if (device := machine.choose_device(flags.device)) == "cpu" != flags.device:
        raise UserError(f"torch {torch.__version__} finds no GPU here; try --device cpu")
    flags = replace(flags, device=device)
    if flags.out.exists() and not flags.out.read_bytes().startswith(b"# gpu-check\n"):
        raise UserError(f"{flags.out} would be lost; choose another --out")
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    outputs, patience = {}, 3 if device == "cpu" else 1  # a slow CPU compiles slowly
    with TemporaryDirectory() as folder:
        for part, end in PARTS.items():
            if part == "all" and processes_for(device) < 2:
                continue
            note(f"running: {part}")
            outputs[part] = run_part(
                part, flags.device, Path(folder), start + end * patience - time.monotonic()
            )
    described = describe_machine(flags.device, max(1, count_gpus(device)))
    system = f"Python {platform.python_version()}, {platform.platform()}, CUDA {torch.version.cuda}"
    head = "\n".join(
        [*described.values(), system, f"took {time.monotonic() - start:.0f} s", *untested(device)]
    )
    body = "\n\n".join([head, *describe(outputs, flags.device)])
    report = f"# gpu-check\n\n```text\n{body}\n```\n"
    flags.out.write_text(report, "utf-8")
    print(report)
    note(f"The report is in {flags.out}")
    sys.exit(not all(worked for worked, _ in outputs.values()))


if __name__ == "__main__":
    main()
