"""Released functions that nanoglu itself no longer calls, each in terms of today's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from analysis import planning, variants
from analysis.comparison import unfairness
from configs.flags import Start, as_flags, parse_given
from configs.settings import Settings
from data.readers import finding, sources, tables
from data.tokenizer import Tokenizer
from model import Llama
from runtime.generation import Sampling
from runtime.store.checkpoint import snapshot
from runtime.store.options import resumed_settings
from runtime.store.tensors import save_tensors
from sample import generate_tokens


def parse_train_flags(argv: Sequence[str], base: Settings) -> tuple[Start, Settings]:
    given = parse_given(argv)
    return Start(given.pop("config", None), given.pop("resume", None)), replace(base, **given)


def resumed(argv: list[str], run: Path) -> Settings:
    given = parse_given(argv)
    return resumed_settings(run, {n: v for n, v in given.items() if n not in ("config", "resume")})


def choices(spec: str, option: str = "--vary") -> list[tuple[str, list[str]]]:
    name = variants.setting_of(spec)
    return [
        (label if name == "ffn" else f"{name}={label}", as_flags({name: value}))
        for label, value in variants.parse_spec(spec, option)
    ]


def plan_variants(flags: variants.Flags, train_flags: list[str]) -> dict[str, Settings]:
    return variants.variant_settings(flags, parse_given(train_flags, "compare"))


def describe_plan(
    variants: dict[str, Settings], lrs: tuple[float | str, ...], processes: int
) -> dict[str, Any]:
    return planning.plan_of(variants, lrs, planning.check_variants(variants, processes))


def fairness_warnings(parameters: list[int], passes: float) -> list[str]:
    return unfairness(parameters, passes)


def generate(model: Llama, prompt: Sequence[int], how: Sampling) -> Iterator[list[int]]:
    return generate_tokens(model, torch.tensor([prompt] * how.num_samples), how, how.generator())


def save(
    folder: Path,
    model: Llama,
    tokenizer: Tokenizer,
    facts: dict[str, Any],
    training_state: dict[str, Tensor] | None = None,
) -> None:
    snapshot(folder, model, tokenizer, facts, training_state)()


def write_tensors(path: Path, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
    # Unlike safetensors' writer, this one took tensors that share their memory.
    save_tensors(path, {name: tensor.clone() for name, tensor in tensors.items()}, facts)


def is_binary(path: Path, encoding: str) -> bool:
    return bool(finding.why_unreadable(path, encoding))


def read_parquet(source: finding.Source, field: str | None) -> Iterator[sources.Chunk]:
    with sources.open_bytes(source) as raw:
        yield from sources.read_rows(tables.arrow_rows(raw, ".parquet"), field)
