"""Choices that follow from the machine: device, precision, threads and memory allocation."""

import contextlib
import ctypes
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from pico_ray.errors import UserError

CUDA_13_BUILD = "2.16.0+cu132"
CUDA_12_BUILD = "2.14.1+cu126"
"""Later releases of torch are not built for CUDA 12."""
_MOST_THREADS = 8
"""Any more would queue for Python's interpreter lock."""


def choose_device(setting: str, insist: bool = False) -> torch.device:
    """If this torch cannot use the machine's GPU, `auto` takes the CPU, unless it is to `insist` on the GPU."""
    if setting not in ("auto", "cpu", "cuda"):
        raise UserError(f"The device must be auto, cpu or cuda, not {setting}.")
    if setting != "cpu" and _cuda_works():
        return torch.device("cuda")
    if setting == "cuda" or (setting == "auto" and insist):
        gpu = _installed_gpu()
        if gpu or setting == "cuda":
            raise UserError(_which_torch(gpu))
    return torch.device("cpu")


def _cuda_works() -> bool:
    """A build that has no kernels for a GPU still calls it available."""
    if not torch.cuda.is_available():
        return False
    major, minor = torch.cuda.get_device_capability()
    built_for = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    return 10 * major + minor >= min(built_for, default=0)


def _installed_gpu() -> list[str]:
    """The first GPU's name, compute capability and driver. Empty if there is none, or the user has hidden them."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True).stdout
    match = re.match(r"(.+), (\d+\.\d+), (\d[\d.]*)", answer)
    return list(match.groups()) if match else []


def _which_torch(gpu: list[str]) -> str:
    def install(build: str) -> str:
        index = f"https://download.pytorch.org/whl/{build.partition('+')[2]}"
        return f"`pip install torch=={build} --index-url {index}`"

    where, otherwise = f"torch {torch.__version__} on {platform.node()}", "To use CPUs, set device to cpu."
    if not gpu:
        return (
            f"{where} finds no GPU. For Turing or newer with driver 580, run {install(CUDA_13_BUILD)} there; "
            f"for an older GPU or driver, {install(CUDA_12_BUILD)}. {otherwise}"
        )
    name, capability, driver = gpu
    # CUDA 13 needs Turing or newer and driver 580. CUDA 12.6 has no kernels beyond Hopper.
    new_driver = int(driver.partition(".")[0]) >= 580
    if float(capability) >= 10 and not new_driver:
        remedy = f"Install driver 580 or later, and run {install(CUDA_13_BUILD)}"
    else:
        remedy = f"Run {install(CUDA_13_BUILD if float(capability) >= 7.5 and new_driver else CUDA_12_BUILD)}"
    return f"{where} cannot use its {name} with driver {driver}. {remedy} there. {otherwise}"


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """What products are computed in. Emulated bf16 is ten times slower than fp32, so `auto` wants it native."""
    if precision == "fp16" and device.type != "cuda":
        raise UserError("precision is fp16, which is for GPUs; use auto, bf16 or fp32.")
    if precision != "auto":
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def parallel_map[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> list[Result]:
    """`work` on each item, without gradients. On a CPU each core takes whole items, which beats sharing each one."""
    items, work = list(items), torch.no_grad()(work)
    cores = torch.get_num_threads()
    threads = min(cores, len(items), _MOST_THREADS) if device.type == "cpu" else 1
    if threads <= 1:
        return [work(item) for item in items]

    def take_share() -> None:
        torch.get_num_threads()  # Torch sets a thread up at its first call, which would undo the next line.
        torch.set_num_threads(cores // threads)

    try:
        with ThreadPoolExecutor(threads, initializer=take_share) as pool:
            return list(pool.map(work, items))
    finally:
        torch.set_num_threads(cores)


@contextlib.contextmanager
def without_onednn() -> Iterator[None]:
    """For steps whose shapes keep changing, where oneDNN has little to do.

    It keeps a kernel for each of the last 1,024 shapes. These small blocks lie among the activations, and split the
    memory that a step frees into gaps too short for the next. At two kernels a step, the heap would grow for hours.
    """
    before = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = before


def return_freed_memory() -> None:
    """Hand back the gaps in the heap, for steps that cannot go `without_onednn`."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it unmaps them, and every step pays to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)
