"""What `auto` means on this machine, and what fits in its memory."""

import ctypes
import os
import platform
import re
from pathlib import Path

import psutil
import torch

from configs.settings import Settings, check_choice, divisors, listed
from data.machine import cores
from data.messages import UserError, count, note, note_once
from model import ModelConfig

_VERSION = "0.1.0"  # as in pyproject.toml, which an install does not keep
OLDER_CUDA = (
    "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Dense bf16 FLOP/s from the makers' data sheets. The first name that matches counts.
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
}


def devices() -> list[str]:
    """The kinds of device that are here, the best first."""
    found = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    return [device for device in found if found[device]]


def _why_cuda_fails() -> str:
    """PyPI's torch needs driver 580 and a Turing GPU or later, and hardly says so."""
    if not torch.cuda.device_count():  # This asks the driver, and works with an old one too.
        return ""
    if not torch.cuda.is_available():
        return f"torch is built for CUDA {torch.version.cuda}, which the GPU's driver cannot start"
    major, minor = torch.cuda.get_device_capability()
    built = [
        int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    if 10 * major + minor < min(built, default=0) and not torch.version.hip:
        return f"torch has no kernels for the {torch.cuda.get_device_name()}"
    return ""


def choose_device(asked: str) -> str:
    check_choice("device", asked)
    if asked in ("auto", "cuda") and (problem := _why_cuda_fails()):
        advice = f"{problem}; install another build of torch, as with: {OLDER_CUDA}"
        if asked == "cuda" or torch.cuda.is_available():
            raise UserError(f"{advice}, or use --device cpu")
        note_once(f"warning: this runs on the CPU, since {advice}")
    if asked not in ("auto", *devices()):
        raise UserError(f"torch finds no {asked} device here; use --device auto")
    return devices()[0] if asked == "auto" else asked


def has_native_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    # oneDNN also says yes to x86 CPUs on which it emulates bf16, more slowly than fp32.
    native = platform.machine() == "aarch64" or torch.cpu._is_avx512_bf16_supported()
    return native and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def choose_precision(asked: str, device: str) -> str:
    check_choice("precision", asked)
    if asked == "auto":
        return "bf16" if has_native_bf16(device) else "fp16" if device == "cuda" else "fp32"
    if asked == "fp16" and device == "cpu":
        raise UserError("--precision fp16 needs a GPU; on a CPU use bf16 or fp32")
    if asked != "fp32" and device == "mps" and torch.__version__ < "2.13":
        raise UserError(
            f"on MPS, torch before 2.13 lets {asked} attention see future tokens; upgrade torch, "
            "or use --precision fp32"
        )
    return asked


def choose_compile(settings: Settings, config: ModelConfig) -> str:
    # Compiling takes up to a minute, so it is for runs of about five minutes and more.
    flops = config.flops_per_token * settings.tokens
    repays = {"cpu": flops > 1e14, "cuda": flops > 1e16 or settings.steps >= 10_000, "mps": False}
    if settings.compile == "off" or (settings.compile == "auto" and not repays[settings.device]):
        return "off"
    try:  # a missing compiler shows only when compiled code first runs
        torch.compile(lambda x: x + 1)(torch.ones(8, device=settings.device))
    except RuntimeError as error:
        problem = f"torch.compile does not work here ({str(error).strip().splitlines()[0]})"
        if settings.compile == "on":
            needs = "Triton and a C compiler" if settings.device == "cuda" else "a C++ compiler"
            raise UserError(f"{problem}; install {needs} or use --compile off") from error
        note(f"{problem}, so training is eager")
        return "off"
    return "on"


_made_deterministic = False


def tune_process(device: str) -> None:
    global _made_deterministic
    if platform.libc_ver()[0] == "glibc":
        # glibc returns large blocks to the system, and every step then faults them in again.
        # Keeping them makes a CPU step about 1.5 times as fast.
        # Any trim threshold ends glibc's own tuning, so it is set only once nothing is mapped.
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        if mallopt(mmap_max, 0):
            mallopt(trim_threshold, 2**31 - 1)
    if device == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, for what autocast leaves in fp32
    threads_chosen = {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys()
    if not threads_chosen and cores() < torch.get_num_threads():
        torch.set_num_threads(cores())  # torch does not see a container's quota
    if device == "cpu":
        # Compiled code would add up the embedding's gradient in whatever order threads finish.
        _made_deterministic |= not torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    elif _made_deterministic:  # It was for an earlier run on the CPU, and would slow a GPU.
        _made_deterministic = False
        torch.use_deterministic_algorithms(False)


def describe(device: str, processes: int) -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    cpu = f"{found[1] if found else platform.machine()}, {count(torch.get_num_threads(), 'thread')}"
    name = {"cpu": cpu, "mps": "Apple GPU"}.get(device) or torch.cuda.get_device_name()
    return {
        "hardware": f"{processes} x {name}" if processes > 1 else name,
        "version": f"nanoglu {_VERSION}, torch {torch.__version__}",
    }


def peak_flops(device: str) -> float | None:
    name = torch.cuda.get_device_name() if device == "cuda" else ""
    return next((flops for card, flops in PEAK_FLOPS.items() if card in name), None)


def memory_size(device: str) -> int:
    """The bytes that one process has to itself."""
    if device == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()  # free, or ours already
    size = psutil.virtual_memory().total
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        size = min(size, int(limit))
    size //= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if (
        hasattr(psutil, "RLIMIT_AS")
        and (allowed := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0
    ):
        size = min(size, allowed)  # ulimit -v
    return size


def spare_host_memory() -> int:
    """The bytes that this process can still take, outside any GPU."""
    unused = memory_size("cpu") - psutil.Process().memory_info().rss
    return min(unused, psutil.virtual_memory().available)


def memory_needed(settings: Settings, config: ModelConfig, processes: int = 1) -> tuple[int, int]:
    """Estimated bytes for the weights, gradients and optimizer, and for each sequence."""
    activation = 4 if settings.precision == "fp32" else 2
    hidden = (4 if config.gated else 2) * config.width
    layer = 16 * config.dim + activation * (8 * config.dim + hidden)
    scored = config.vocab_size
    if settings.negatives:  # A sampled softmax scores the batch's targets and those.
        scored = min(scored, settings.batch_size * settings.context + settings.negatives)
    token = config.layers * layer + 14 * scored
    buckets = 4 if processes > 1 else 0  # DDP's own copy of the gradients
    return (18 + buckets) * config.parameters, token * settings.context


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"


def check_fit(needed: int, device: str, advice: str) -> None:
    if needed > (size := memory_size(device)):
        raise UserError(
            f"this needs about {gigabytes(needed)} of memory and a process has {gigabytes(size)} "
            f"on the {device}; {advice}"
        )


def micro_batch(settings: Settings, config: ModelConfig, processes: int) -> int:
    """The sequences that each process takes at a time."""
    share, rest = divmod(settings.batch_size, processes)
    if rest:
        near = [n * processes for n in (share, share + 1) if n]
        raise UserError(
            f"--batch-size {settings.batch_size} does not divide among {processes} processes; "
            f"it can be {listed(near)}"
        )
    if settings.micro_batch_size is None:
        fixed, each = memory_needed(settings, config, processes)
        room = (memory_size(settings.device) - fixed) // 2
        if settings.device != "cuda":
            room = min(room, 10**9)  # more is no faster, and the memory is not ours alone
        return max(n for n in divisors(share) if n == 1 or n * each <= room)
    if share > settings.micro_batch_size and share % settings.micro_batch_size:
        raise UserError(
            f"--micro-batch-size {settings.micro_batch_size} does not divide a process's "
            f"{share} sequences of the batch; it can be {listed(divisors(share))}"
        )
    return min(share, settings.micro_batch_size)


def check_training_fits(settings: Settings, config: ModelConfig, processes: int) -> None:
    rows = micro_batch(settings, config, processes)
    fixed, each = memory_needed(settings, config, processes)
    check_fit(fixed + each, settings.device, "lower --dim, --layers or --context")
    if settings.device != "cuda":  # a GPU says when it runs out; the system kills instead
        check_fit(fixed + rows * each, settings.device, "lower --micro-batch-size")


def check_sampling_fits(config: ModelConfig, samples: int, tokens: int, device: str) -> None:
    numbers = 2 * config.layers * config.kv_heads * config.head_dim * min(tokens, config.context)
    numbers += 4 * config.vocab_size  # Beside the KV cache, the logits in their several forms.
    check_fit(4 * samples * numbers, device, "lower --num-samples")
