"""What fits the memory: an estimate for a run, and the sequences to take at a time."""

import os

import psutil
import torch

from common.files import CGROUP
from common.messages import UserError, listed
from configs.settings import Settings, divisors
from model import ModelConfig


def memory_size(device: str) -> int:
    """The bytes that one process has to itself."""
    if device == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()  # free, or ours already
    if device == "mps":  # It shares the machine's memory, of which Metal allows it a part.
        return torch.mps.recommended_max_memory()
    size, container = psutil.virtual_memory().total, CGROUP / "memory.max"
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        size = min(size, int(limit))
    return size // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _has_flash_attention(precision: str) -> bool:
    """It alone takes heads of any size. Windows lacks it, and so do cards before Ampere."""
    is_built = torch.backends.cuda.is_flash_attention_available() and torch.cuda.is_available()
    return is_built and precision != "fp32" and torch.cuda.get_device_capability() >= (8, 0)


def memory_needed(settings: Settings, config: ModelConfig, processes: int = 1) -> tuple[int, int]:
    """Estimated bytes for the weights, gradients and optimizer, and for each sequence."""
    activation = 4 if settings.precision == "fp32" else 2
    hidden = 4 * config.width if config.gated else 2 * config.width
    layer, logit = 16 * config.dim + activation * (8 * config.dim + hidden), 14
    on_gpu = settings.device == "cuda"
    if on_gpu and settings.compile == "on":  # Fused kernels keep fewer results, and none in fp32.
        layer, logit = (
            8 * config.dim + activation * (8 * config.dim + 3 * hidden // 4),
            activation + 1,
        )
    scored = config.vocab_size
    if settings.negatives:  # A sampled softmax scores the batch's targets and those.
        scored = min(scored, settings.batch_size * settings.context + settings.negatives)
    buckets = 4 if processes > 1 else 0  # DDP's own copy of the gradients
    # On a GPU, only a compiled model's attention goes without its mask, and can be flash attention.
    is_masked = on_gpu and settings.compile != "on"
    masks = config.layers * activation * settings.context**2 if is_masked else 0
    if (
        on_gpu
        and config.head_dim % 8
        and (is_masked or not _has_flash_attention(settings.precision))
    ):
        layer += 12 * config.heads * settings.context  # torch's last kernel stores the scores.
    token = config.layers * layer + logit * scored
    if on_gpu:  # It evaluates as many sequences at a time as it trains, over the whole vocabulary.
        token = max(token, 9 * config.vocab_size)
    return (18 + buckets) * config.parameters + masks, token * settings.context


def check_fit(needed: int, device: str, advice: str) -> None:
    if needed > (size := memory_size(device)):
        raise UserError(
            f"this needs about {needed / 1e9:,.2f} GB of memory and a process has "
            f"{size / 1e9:,.2f} GB on the {device}; {advice}"
        )


def micro_batch_size(
    settings: Settings, config: ModelConfig, processes: int, check: bool = True
) -> int:
    """The sequences that each process takes at a time. `check` refuses what cannot fit."""
    share, rest = divmod(settings.batch_size, processes)
    if rest:
        raise UserError(
            f"--batch-size {settings.batch_size} does not divide among {processes} processes; "
            f"it can be {listed(n * processes for n in (share, share + 1) if n)}"
        )
    fixed, each = memory_needed(settings, config, processes)
    size = memory_size(settings.device)
    room = (size - fixed) // 2  # Other programs share this memory.
    if settings.device == "cuda":  # A tenth is for the gaps between the allocator's blocks.
        room = int(0.9 * size) - fixed
    if settings.device == "cpu":  # More is no faster. With dropout, stored runs took up to 1 GB.
        room = min(room, 10**9 if settings.dropout else 5 * 10**8)
    fitting = max(n for n in divisors(share) if n == 1 or n * each <= room)
    if share % (rows := min(share, settings.micro_batch_size or fitting)):
        raise UserError(
            f"--micro-batch-size {rows} does not divide a process's {share} sequences of the "
            f"batch; it can be {listed(divisors(share))}"
        )
    if check:
        check_fit(fixed + each, settings.device, "lower --dim, --layers or --context")
    if check and settings.device != "cuda":  # A GPU says when it runs out. The system kills.
        check_fit(fixed + rows * each, settings.device, "lower --micro-batch-size")
    return rows
