"""The machine: what `auto` means on it, and how this process is set up for it."""

import ctypes
import os
import platform
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.files import cores
from common.messages import UserError, note_once

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Dense 16-bit TFLOP/s with fp32 sums, from the makers' data sheets, by a pattern for the card's
# name. The first that matches counts.
PEAKS = {"H100 PCIe": 756, "H[12]00 NVL": 835, "H100": 989, "G?H200": 989, "B200": 2250}
PEAKS |= {"A100": 312, "L40S": 362, "L4": 121, "V100": 125, "T4": 65}
PEAKS |= {"RTX 3090$": 71, "RTX 4090$": 165, "RTX 5090$": 210}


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
    built = map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list())))
    too_old = 10 * major + minor < min(built, default=0) and not torch.version.hip
    return f"torch has no kernels for the {torch.cuda.get_device_name()}" if too_old else ""


def choose_device(asked: str) -> Any:
    if asked in ("auto", "cuda") and (problem := _why_cuda_fails()):
        advice = f"{problem}; install a build that suits it from https://pytorch.org"
        if asked == "cuda" or torch.cuda.is_available():
            raise UserError(f"{advice}, or use --device cpu")
        note_once(f"warning: this runs on the CPU, since {advice}")
    if asked not in ("auto", *devices()):
        raise UserError(f"torch finds no {asked} device here; use --device auto")
    device = devices()[0] if asked == "auto" else asked
    if device == "mps" and torch.__version__ < "2.13":
        raise UserError("on MPS, results are wrong before torch 2.13; upgrade, or use --device cpu")
    return device


def choose_precision(asked: str, device: str) -> Any:
    if asked == "auto" and device == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if asked == "auto":  # oneDNN also offers bf16 where it emulates that, more slowly than fp32.
        native = platform.machine() == "aarch64" or torch.cpu._is_avx512_bf16_supported()
        native = native and device == "cpu" and torch.backends.mkldnn.is_available()
        return "bf16" if native and torch.ops.mkldnn._is_mkldnn_bf16_supported() else "fp32"
    if asked == "fp16" and device == "cpu":
        raise UserError("--precision fp16 needs a GPU; on a CPU use bf16 or fp32")
    return asked


def autocast(device: str, precision: str) -> torch.autocast:
    return torch.autocast(device, DTYPES[precision], enabled=precision != "fp32")


def tune_process(device: str) -> None:
    if platform.libc_ver()[0] == "glibc":
        # glibc returns large blocks to the system, and every step then faults them in again.
        # Keeping them makes a CPU step about 1.5 times as fast.
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        if mallopt(mmap_max, 0):
            mallopt(trim_threshold, 2**31 - 1)
    if not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        torch.set_num_threads(min(cores(), torch.get_num_threads()))  # torch sees no quota.
    # TF32 is for what autocast leaves in fp32. A caller's choice stands, by either of torch's two
    # switches. This is the older one, which torch's own max-autotune still reads.
    if device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "none":
        torch.backends.cuda.matmul.allow_tf32 = True
    # Compiled CPU code would add up the embedding's gradient in whatever order threads finish.
    torch.use_deterministic_algorithms(device == "cpu")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def peak_flops(device: str) -> float | None:
    name = torch.cuda.get_device_name() if device == "cuda" else ""
    if "MIG" in name:  # It is a slice of the card.
        return None
    peaks = (1e12 * peak for card, peak in PEAKS.items() if re.search(rf"\b{card}\b", name))
    return next(peaks, None)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    if device.type == "cuda":  # From pinned memory, the copy makes nothing wait.
        return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)
    return torch.from_numpy(array).to(device)
