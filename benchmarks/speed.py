"""Training and decoding speed, beside transformers on the same shape: `make bench`."""

from runtime import startup  # noqa: F401  # isort: skip  # It has to come before torch.

import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import torch

import export
from benchmarks.measure import (
    Turns,
    describe_machine,
    in_own_process,
    in_turns,
    matmul_rate,
    peak_megabytes,
    table,
)
from common.messages import command, note
from configs.flags import parse
from configs.settings import Device
from runtime import machine
from runtime.flops import estimate_flops
from runtime.generation import Sampling
from runtime.store.checkpoint import Checkpoint
from runtime.store.folder import read_run_settings
from runtime.store.metrics import OnStep
from runtime.store.options import choose_settings, parse_given
from sample import stream
from train import train

# The compare preset has the full softmax in every release, as transformers does.
REFERENCE = (
    "--config compare --vocab-size 4096 --dim 288 --layers 6 --heads 6 --kv-heads 2 --context 256 "
    "--batch-size 16"
)
NEW_TOKENS, DECODINGS = 255, 7
Row = dict[str, float]


@dataclass(frozen=True)
class Flags:
    """Time training and decoding, ours and transformers', in processes that take turns."""

    device: Device = "auto"
    """auto takes the first of CUDA, MPS and CPU that is there."""
    out: Path = Path("runs/bench.json")
    """Where the figures go as JSON."""


def timing_plan(device: str) -> tuple[int, int]:
    """How many stretches are timed, after two that warm up, and the steps in each."""
    return (15, 20) if device == "cuda" else (7, 2)


def training_row(run: Path, tokens_per_s: float) -> Row:
    on_gpu = read_run_settings(run).device == "cuda"
    config = Checkpoint.open(run).config
    return {
        "tokens_per_s": tokens_per_s,
        "parameters": config.parameters,
        "flops_per_s": tokens_per_s * estimate_flops(config),
        "peak_mb": torch.cuda.max_memory_allocated() / 1e6 if on_gpu else peak_megabytes(),
    }


def our_training(
    run: Path,
    flags: str,
    device: str,
    on_step: OnStep = lambda *_: None,
    turns: Turns | None = None,
) -> Row:
    """A real run. Each stretch ends on a step that logs, and so waits for the device."""
    (stretches, steps), clock = timing_plan(device), turns or Turns()
    flags += f" --steps {(2 + stretches) * steps} --log-every {steps} --val-bytes 2000"
    given = parse_given([*flags.split(), "--device", device, "--out", str(run)])
    settings, _ = choose_settings(given | {"data": ()})

    def after(step: int, figures: dict[str, float]) -> None:
        on_step(step, figures)
        if step % steps == 0:
            clock.end_stretch()

    train(settings, on_step=after)
    return training_row(run, steps * settings.batch_size * settings.context / clock.median())


def open_in_transformers(run: Path) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.LlamaForCausalLM.from_pretrained(run / "best")
    return model.to(read_run_settings(run).device)


def their_training(run: Path, fast: bool, turns: Turns | None = None) -> Row:
    """The run's model under the step of transformers' Trainer: clipping and fused AdamW."""
    settings, model = read_run_settings(run), open_in_transformers(run).train()
    forward = torch.compile(model) if fast else model
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    shape = settings.batch_size, settings.context
    ids = torch.randint(model.config.vocab_size, shape, device=settings.device)
    mixed = fast and settings.precision != "fp32"
    (stretches, steps), clock = timing_plan(settings.device), turns or Turns()
    for _ in range(2 + stretches):
        for _ in range(steps):
            with torch.autocast(settings.device, machine.DTYPES[settings.precision], mixed):
                loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        clock.end_stretch()
    return training_row(run, steps * ids.numel() / clock.median())


def decoding_row(generate: Callable[[], int], turns: Turns) -> Row:
    """`generate` returns how many tokens it made, which its seed keeps the same."""
    for _ in range(2 + DECODINGS):
        tokens = generate()
        turns.end_stretch()
    return {"tokens_per_s": tokens / turns.median()}


def our_decoding(run: Path, samples: int, turns: Turns) -> Row:
    checkpoint = Checkpoint.open(run)
    model = checkpoint.load(read_run_settings(run).device)
    how = Sampling(max_new_tokens=NEW_TOKENS, num_samples=samples, seed=0)
    return decoding_row(lambda: len(list(stream(model, checkpoint.tokenizer, how))), turns)


def their_decoding(run: Path, turns: Turns) -> Row:
    model = open_in_transformers(run)
    prompt = torch.tensor([[model.config.bos_token_id]], device=model.device)
    how = {"do_sample": True, "temperature": 0.8, "top_k": 0, "eos_token_id": None}
    return decoding_row(
        lambda: model.generate(prompt, max_new_tokens=NEW_TOKENS, **how).numel() - 1, turns
    )


def llama_cpp_decoding(run: Path, turns: Turns) -> Row:
    """By llama-bench's own clock, which leaves out loading the model and also sampling."""
    with redirect_stdout(sys.stderr):
        export.main([str(run), "--out", str(file := run / "model.gguf")])
    flags = f"-p 0 -n {NEW_TOKENS} -t {torch.get_num_threads()} -r 1 -o json".split()
    speeds = []
    for _ in range(2 + DECODINGS):
        done = subprocess.run(["llama-bench", "-m", file, *flags], capture_output=True, check=True)
        speeds.append(json.loads(done.stdout)[0]["avg_ts"])
        turns.end_stretch()
    return {"tokens_per_s": statistics.median(speeds[2:])}


def measure_all(device: str, precision: str, folder: Path) -> dict[str, Row]:
    """The rows of a group take turns. transformers gets its model from a run made before them."""

    def ours(flags: str) -> Callable[..., Row]:
        return partial(our_training, Path(mkdtemp(dir=folder), "run"), flags, device)

    def model_of(flags: str) -> Path:
        run = Path(mkdtemp(dir=folder), "run")
        in_own_process(our_training, run, f"{flags} --compile off", device)
        return run

    adamw, run = f"{REFERENCE} --optimizer adamw", model_of(REFERENCE)
    training: dict[str, Callable[..., Row]] = {
        "train transformers, fp32 eager": partial(their_training, run, False),
        f"train transformers, {precision} compiled": partial(their_training, run, True),
        "train swiglu, AdamW, eager": ours(f"{adamw} --compile off"),
        "train swiglu, AdamW": ours(f"{adamw} --compile on"),
        "train swiglu, Muon": ours(f"{REFERENCE} --compile on"),
    }
    if precision != "fp32":  # which most laptops use
        run32 = model_of(f"{REFERENCE} --precision fp32")
        training["train transformers, fp32 compiled"] = partial(their_training, run32, True)
        training["train swiglu, AdamW, fp32"] = ours(f"{adamw} --compile on --precision fp32")
    note("measuring: training")
    rows = in_turns(training)
    decoding: dict[str, Callable[..., Row]] = {
        "decode transformers": partial(their_decoding, run),
        "decode 1 sample": partial(our_decoding, run, 1),
        "decode 8 samples": partial(our_decoding, run, 8),
    }
    if device == "cpu" and shutil.which("llama-bench"):
        decoding["decode llama.cpp"] = partial(llama_cpp_decoding, run)
    note("measuring: decoding")
    return rows | in_turns(decoding)


@command
def main(argv: list[str]) -> None:
    flags = parse(Flags, argv)
    device = machine.choose_device(flags.device)
    precision = machine.choose_precision("auto", device)
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    rate, peak = in_own_process(matmul_rate, device, precision), machine.peak_flops(device)
    with TemporaryDirectory() as folder:
        rows = measure_all(device, precision, Path(folder))

    baselines = {
        "train swiglu, AdamW": f"train transformers, {precision} compiled",
        "train swiglu, AdamW, fp32": "train transformers, fp32 compiled",
        "train swiglu, AdamW, eager": "train transformers, fp32 eager",
        "train swiglu, Muon": "train swiglu, AdamW",
        "decode 1 sample": "decode transformers",
        "decode 8 samples": "decode 1 sample",
        "decode llama.cpp": "decode 1 sample",
    }
    formats = {"tokens_per_s": ",.0f", "of_matmul": ".0%", "peak_mb": ",.0f", "ratio": ".2f"}
    if peak:
        formats = {"mfu": ".1%"} | formats
    lines = [["", *formats, "against"]]
    for name, row in rows.items():
        if flops := row.get("flops_per_s"):
            row["of_matmul"] = flops / rate
            if peak:
                row["mfu"] = flops / peak
        if name in baselines:
            row["ratio"] = row["tokens_per_s"] / rows[baselines[name]]["tokens_per_s"]
        cells = [format(row[key], form) if key in row else "" for key, form in formats.items()]
        lines.append([name, *cells, baselines.get(name, "").partition(" ")[2]])

    where = describe_machine() + (f", {torch.cuda.get_device_name()}" if device == "cuda" else "")
    print(f"{where}; {precision} matmul at {rate / 1e9:,.0f} GFLOP/s\n\n{table(*lines)}")
    figures = {"machine": where, "precision": precision, "matmul_flops_per_s": rate}
    flags.out.write_text(json.dumps(figures | {"rows": rows, "baselines": baselines}, indent=2))
    note(f"\nThe same figures are in {flags.out}")


if __name__ == "__main__":
    main()
