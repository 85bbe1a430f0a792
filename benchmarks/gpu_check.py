"""One report that shows whether a GPU works, and how well: `make gpu-check`."""

import json
import os
import platform
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import psutil
import torch
import tyro

from benchmarks import speed
from benchmarks.measure import table
from configs.settings import parse
from data.messages import ROOT, UserError, command, note
from runtime import machine

SMALL = "--dim 48 --layers 1 --context 32 --batch-size 4 --vocab-size 400 --max-bytes 100000"
SMALL += " --negatives 0"  # as in the large preset
# The seconds after the start by which each part must end, so that time left over is passed on.
PARTS = {"tests": 240, "ours": 360, "theirs": 470}
# What the profiler records when the host waits for a result.
WAITS = {"cuda": ("cudaStreamSynchronize", "cudaEventSynchronize"), "cpu": ("aten::item",)}


@dataclass(frozen=True)
class Flags:
    """Run the GPU tests and profile the 124M model beside transformers, within eight minutes."""

    device: Annotated[str, tyro.conf.arg(metavar="{cuda,cpu}")] = "cuda"
    """cpu runs the same code at a small size."""
    out: Path = Path("runs/gpu-check.md")
    """Where the report goes."""


def ours(run: Path, device: str) -> dict[str, Any]:
    """A real run. One stretch of its warm-up is profiled, short of the step that logs."""
    from torch._dynamo.utils import counters

    steps, on_gpu = speed.timing_plan(device)[1], device == "cuda"
    profiler, graphs = torch.profiler.profile(), []

    def on_step(step: int, figures: object) -> None:
        graphs.append(counters["stats"]["unique_graphs"])
        if step == steps:
            profiler.start()
        if step == 2 * steps - 1:
            profiler.stop()

    row = speed.our_training(
        run, f"{speed.LARGE if on_gpu else SMALL} --compile on", device, on_step
    )
    events = list(profiler.key_averages())
    costs = {
        event.key: event.self_device_time_total if on_gpu else event.self_cpu_time_total
        for event in events
        if event.device_type.name.lower() == device and not event.is_user_annotation
    }
    whole, names = sum(costs.values()) or 1, [event.key for event in events]
    fused = sorted(n for n in names if re.match(r"aten::_scaled_dot_product_\w+", n))
    return row | {
        "attention": ", ".join(fused) or "no fused kernel",
        "graph breaks": sum(counters["graph_break"].values()),
        "recompilations": graphs[-1] - graphs[0],
        "host synchronisations a step": sum(e.count for e in events if e.key in WAITS[device])
        / (steps - 1),
        "kernels": [
            (n[:90], costs[n] / whole) for n in sorted(costs, key=costs.__getitem__)[::-1][:10]
        ],
    }


def theirs(run: Path, device: str) -> dict[str, Any]:
    return speed.their_training(run, fast=True)


def run_part(part: str, device: str, folder: Path, seconds: float) -> tuple[bool, str]:
    """In a process of its own, so that a crash or a hang still leaves a report."""
    call = (
        "import json, pathlib, sys; from benchmarks import gpu_check; "
        f"print(json.dumps(gpu_check.{part}(pathlib.Path(sys.argv[1]), {device!r})))"
    )
    arguments = ["-c", call, str(folder / "run")]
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
    peak = machine.peak_flops(device)
    lines = [
        [
            {"ours": "nanoglu, Muon", "theirs": "transformers, AdamW"}[part],
            f"{row['tokens_per_s']:,.0f}",
            f"{row['flops_per_s'] / peak:.1%}" if peak else "unknown peak",
            f"{row['peak_mb']:,.0f}",
        ]
        for part, row in rows.items()
    ]
    sections.append(table(["compiled training", "tokens a second", "MFU", "peak MB"], *lines))
    if our := rows.get("ours"):
        findings = "attention", "graph breaks", "recompilations", "host synchronisations a step"
        said = [
            f"parameters: {our['parameters']:,}",
            *(f"{name}: {our[name]}" for name in findings),
        ]
        if "theirs" in rows:
            ratio = our["tokens_per_s"] / rows["theirs"]["tokens_per_s"]
            said.append(f"speed: {ratio:.2f} times that of transformers")
        kernels = ([name, f"{share:.1%}"] for name, share in our["kernels"])
        sections += ["\n".join(said), table(["the costliest kernels", "of the time"], *kernels)]
    return sections


@command
def main(argv: list[str]) -> None:
    start, flags = time.monotonic(), parse(Flags, argv)
    if flags.device not in {"cuda", "cpu"} & set(machine.devices()):
        raise UserError(f"torch {torch.__version__} has no {flags.device} here; try --device cpu")
    if flags.out.exists() and not flags.out.read_bytes().startswith(b"# gpu-check\n"):
        raise UserError(f"{flags.out} would be lost; choose another --out")
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    outputs, patience = {}, 1 if flags.device == "cuda" else 3  # a slow CPU compiles slowly
    with TemporaryDirectory() as folder:
        for part, end in PARTS.items():
            note(f"running: {part}")
            outputs[part] = run_part(
                part, flags.device, Path(folder), start + end * patience - time.monotonic()
            )
    described = machine.describe(
        flags.device, max(1, torch.cuda.device_count() * (flags.device == "cuda"))
    )
    system = f"Python {platform.python_version()}, {platform.platform()}, CUDA {torch.version.cuda}"
    head = "\n".join([*described.values(), system, f"took {time.monotonic() - start:.0f} s"])
    body = "\n\n".join([head, *describe(outputs, flags.device)])
    report = f"# gpu-check\n\n```text\n{body}\n```\n"
    flags.out.write_text(report, "utf-8")
    print(report)
    note(f"The report is in {flags.out}")
    sys.exit(not all(worked for worked, _ in outputs.values()))


if __name__ == "__main__":
    main()
