"""Checkpoints written while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data.messages import note
from data.tokenizer import Tokenizer
from model import Llama
from runtime import hardware
from runtime.store import checkpoint

BACKGROUND_FROM = 2**24  # bytes of weights; less is written in a moment


class Saver:
    """One thread writes, in order. Each kind of checkpoint has a copy of the tensors to itself."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.pending: dict[str, Future] = {}
        self.copies: dict[tuple[str, str], Tensor] = {}

    def save(
        self,
        folder: Path,
        model: Llama,
        tokenizer: Tokenizer,
        metadata: dict[str, Any],
        state: dict[str, Tensor] | None,
        then: Callable[[], None],
        final: bool,
    ) -> None:
        """Unless it is `final`, a later save can make up for this one, and nothing waits for it."""
        kind = folder.name.partition("-")[0]
        size = sum(p.nbytes for p in model.parameters())
        in_background = not final and size >= BACKGROUND_FROM
        if in_background and not any(copied == kind for copied, _ in self.copies):
            size += sum(tensor.nbytes for tensor in (state or {}).values())
            in_background = size < hardware.spare_host_memory() / 2  # The copies must fit.
        self.wait(kind if in_background else None)

        def copy(name: str, tensor: Tensor) -> Tensor:
            if not in_background:
                return tensor
            if (kind, name) not in self.copies:  # kept, as fresh memory takes longer than the copy
                pinned = tensor.is_cuda
                self.copies[kind, name] = torch.empty_like(tensor, device="cpu", pin_memory=pinned)
            return self.copies[kind, name].copy_(tensor)

        write = checkpoint.snapshot(folder, model, tokenizer, metadata, state, copy)

        def work() -> None:
            try:
                write()
                then()
            except OSError as error:  # A full disk, or on Windows a program that has the file open.
                if final:
                    raise
                note(f"step {metadata['step']:,} is not in {folder}, but training goes on: {error}")

        if in_background:
            self.pending[kind] = self.thread.submit(work)
        else:
            work()

    def wait(self, kind: str | None = None) -> None:
        """For the writes of one kind or of all, raising what has gone wrong in any."""
        for name, future in list(self.pending.items()):
            if kind in (name, None) or future.done():
                self.pending.pop(name).result()
