"""Choices that follow from the machine: device, precision and memory allocation."""

import ctypes
import platform

import torch

from pico_ray.errors import UserError


def choose_device(setting: str) -> torch.device:
    if setting not in ("auto", "cpu", "cuda"):
        raise UserError(f"The device must be auto, cpu or cuda, not {setting}.")
    if setting == "cuda" and not torch.cuda.is_available():
        raise UserError("device is cuda, but torch finds no GPU here.")
    return torch.device("cuda" if setting != "cpu" and torch.cuda.is_available() else "cpu")


def use_bf16(setting: str, device: torch.device) -> bool:
    """Emulated bf16 is about ten times slower than fp32, so `auto` asks for the native instructions."""
    if setting != "auto":
        return setting == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it unmaps them, and every step pays to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)
