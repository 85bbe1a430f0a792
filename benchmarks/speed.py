"""Training and decoding speed, beside transformers on the same shape: `make bench`."""

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import torch

from benchmarks.measure import (
    describe_machine,
    in_own_process,
    matmul_rate,
    peak_megabytes,
    seconds,
    table,
)
from configs.flags import parse
from configs.settings import one_of
from data.messages import note
from runtime import hardware
from runtime.command import command
from runtime.generation import Sampling
from runtime.store.checkpoint import Checkpoint
from runtime.store.logs import read_log, series
from runtime.store.options import read_options, read_run_settings
from sample import stream
from train import OnStep, train

REFERENCE = "--dim 288 --layers 6 --heads 6 --kv-heads 2 --context 256 --batch-size 16"
# The preset's model on the default text, with the part of its batch that one GPU takes at a time.
LARGE = "--config gpu-124m --data --batch-size 32"
NEW_TOKENS = 255
Row = dict[str, float]


@dataclass(frozen=True)
class Flags:
    """Time training and decoding, ours and transformers', each in a process of its own."""

    device: Annotated[str, one_of("device")] = "auto"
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
        "flops_per_s": tokens_per_s * config.flops_per_token,
        "peak_mb": torch.cuda.max_memory_allocated() / 1e6 if on_gpu else peak_megabytes(),
    }


def our_training(run: Path, flags: str, device: str, on_step: OnStep = lambda *_: None) -> Row:
    """A real run, and the speed that it logged."""
    stretches, steps = timing_plan(device)
    flags += f" --steps {(2 + stretches) * steps} --log-every {steps} --val-bytes 2000"
    settings, _ = read_options([*flags.split(), "--device", device, "--out", str(run)])
    train(settings, on_step=on_step)
    return training_row(run, statistics.median(series(read_log(run), "tokens_per_s")[1][2:]))


def open_in_transformers(run: Path) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.LlamaForCausalLM.from_pretrained(run / "best")
    return model.to(read_run_settings(run).device)


def their_training(run: Path, fast: bool) -> Row:
    """The run's model under the step of transformers' Trainer: clipping and fused AdamW."""
    settings, model = read_run_settings(run), open_in_transformers(run).train()
    forward = torch.compile(model) if fast else model
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    shape = settings.batch_size, settings.context
    ids = torch.randint(model.config.vocab_size, shape, device=settings.device)
    mixed = fast and settings.precision != "fp32"
    stretches, steps = timing_plan(settings.device)

    def stretch() -> None:
        for _ in range(steps):
            with torch.autocast(settings.device, hardware.DTYPES[settings.precision], mixed):
                loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    return training_row(run, steps * ids.numel() / seconds(stretch, stretches, warm_ups=2))


def decoding_row(generate: Callable[[], int]) -> Row:
    """`generate` returns how many tokens it made, which its seed keeps the same."""
    return {"tokens_per_s": generate() / seconds(generate, repeats=5)}


def our_decoding(run: Path, samples: int, fast: bool = True) -> Row:
    checkpoint = Checkpoint.open(run)
    model = checkpoint.load(read_run_settings(run).device)
    how = Sampling(max_new_tokens=NEW_TOKENS, num_samples=samples, seed=0, fast=fast)
    return decoding_row(lambda: len(list(stream(model, checkpoint.tokenizer, how))))


def their_decoding(run: Path) -> Row:
    model = open_in_transformers(run)
    prompt = torch.tensor([[model.config.bos_token_id]], device=model.device)
    how = {"do_sample": True, "temperature": 0.8, "top_k": 0, "eos_token_id": None}
    return decoding_row(
        lambda: model.generate(prompt, max_new_tokens=NEW_TOKENS, **how).numel() - 1
    )


def measure_all(device: str, precision: str, folder: Path) -> dict[str, Row]:
    rows: dict[str, Row] = {}

    def measure(name: str, function: Callable[..., Row], *arguments: object) -> None:
        note(f"measuring: {name}")
        rows[name] = in_own_process(function, *arguments)

    def ours(name: str, flags: str) -> Path:
        run = folder / str(len(rows))
        measure(f"train {name}", our_training, run, flags, device)
        return run

    compiled = f"{REFERENCE} --compile on"
    run = ours("swiglu, AdamW, eager", f"{REFERENCE} --compile off --optimizer adamw")
    measure("train transformers, fp32 eager", their_training, run, False)
    measure(f"train transformers, {precision} compiled", their_training, run, True)
    ours("swiglu, AdamW", f"{compiled} --optimizer adamw")
    ours("swiglu, Muon", compiled)
    if precision != "fp32":  # which most laptops use
        run32 = ours("swiglu, AdamW, fp32", f"{compiled} --optimizer adamw --precision fp32")
        measure("train transformers, fp32 compiled", their_training, run32, True)
    if device == "cuda":
        large = ours("124M, Muon", f"{LARGE} --compile on")
        measure(f"train 124M transformers, {precision} compiled", their_training, large, True)
    measure("decode transformers", their_decoding, run)
    measure("decode 1 sample, --no-fast", our_decoding, run, 1, False)
    measure("decode 1 sample", our_decoding, run, 1)
    measure("decode 8 samples", our_decoding, run, 8)
    return rows


@command
def main(argv: list[str]) -> None:
    flags = parse(Flags, argv)
    device = hardware.choose_device(flags.device)
    precision = hardware.choose_precision("auto", device)
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    rate, peak = in_own_process(matmul_rate, device, precision), hardware.peak_flops(device)
    with TemporaryDirectory() as folder:
        rows = measure_all(device, precision, Path(folder))

    baselines = {
        "train swiglu, AdamW": f"train transformers, {precision} compiled",
        "train swiglu, AdamW, fp32": "train transformers, fp32 compiled",
        "train swiglu, AdamW, eager": "train transformers, fp32 eager",
        "train swiglu, Muon": "train swiglu, AdamW",
        "train 124M, Muon": f"train 124M transformers, {precision} compiled",
        "decode 1 sample": "decode transformers",
        "decode 8 samples": "decode 1 sample",
    }
    formats = {"tokens_per_s": ",.0f", "of_matmul": ".0%", "peak_mb": ",.0f", "ratio": ".2f"}
    formats = ({"mfu": ".1%"} if peak else {}) | formats
    lines = [["", *formats, "against"]]
    for name, row in rows.items():
        if flops := row.get("flops_per_s"):
            row |= {"of_matmul": flops / rate} | ({"mfu": flops / peak} if peak else {})
        if name in baselines:
            row["ratio"] = row["tokens_per_s"] / rows[baselines[name]]["tokens_per_s"]
        cells = [format(row[key], form) if key in row else "" for key, form in formats.items()]
        lines.append([name, *cells, baselines.get(name, "").partition(" ")[2]])

    machine = describe_machine() + (f", {torch.cuda.get_device_name()}" if device == "cuda" else "")
    print(f"{machine}; {precision} matmul at {rate / 1e9:,.0f} GFLOP/s\n\n{table(*lines)}")
    figures = {"machine": machine, "precision": precision, "matmul_flops_per_s": rate}
    flags.out.write_text(json.dumps(figures | {"rows": rows, "baselines": baselines}, indent=2))
    note(f"\nThe same figures are in {flags.out}")


if __name__ == "__main__":
    main()
