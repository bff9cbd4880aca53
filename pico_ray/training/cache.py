"""The frozen layers' output, computed once and kept on disk for every epoch, trial and later run."""

import io
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from pico_ray.console import progress, say
from pico_ray.data.tokens import Example
from pico_ray.model.batch import Batch, inference_batches
from pico_ray.model.network import Network
from pico_ray.runtime.files import write_bytes
from pico_ray.runtime.hardware import compute_dtype, parallel_map
from pico_ray.runtime.hashing import fingerprint
from pico_ray.runtime.paths import cache_folder

_PIECE_TOKENS = 32_768


class StateCache:
    def __init__(self, network: Network) -> None:
        self._network, self._folder = network, cache_folder() / "states"
        self._limit = self._room = network.config.cache_gigabytes * 1e9
        self._states: dict[bytes, NDArray[np.float16]] = {}

    def attach(self, examples: Sequence[Example]) -> None:
        """Give examples their `states`, mapped from disk. Those for which there is no room are encoded at each use."""
        if not self._network.encoder.has_frozen_part:
            return
        try:
            self._load_all(self._pieces({key: e for e in examples if (key := _key(e)) not in self._states}))
        except OSError as error:
            self._room = 0
            say(f"Cannot write to the cache in {self._folder}: {error.strerror or error}. Going on without it.")
        self.recall(examples)

    def recall(self, examples: Sequence[Example]) -> None:
        """As `attach`, but only for texts that it has been given before."""
        for example in examples:
            example.states = self._states.get(_key(example))

    @cached_property
    def _weights(self) -> bytes:
        network = self._network
        return f"{compute_dtype(network.config.precision, network.device)} {network.encoder.frozen_identity()}".encode()

    def _pieces(self, examples: dict[bytes, Example]) -> dict[Path, dict[bytes, Example]]:
        """Groups of examples, each under a name that hashes the weights and the tokens, whatever their order."""
        groups: list[dict[bytes, Example]] = []
        tokens, encoder = _PIECE_TOKENS, self._network.encoder
        token_bytes = 2 * encoder.width * (2 if encoder.with_lower else 1)
        for key in sorted(examples, key=lambda key: (len(key), key)):
            size = token_bytes * len(examples[key].ids)
            if size > self._room:
                break
            if tokens >= _PIECE_TOKENS:
                groups.append({})
                tokens = 0
            groups[-1][key] = examples[key]
            tokens += len(examples[key].ids)
            self._room -= size
        names = (fingerprint([self._weights, *group], 32) for group in groups)
        return {self._folder / f"{name}.npy": group for name, group in zip(names, groups, strict=True)}

    def _load_all(self, pieces: dict[Path, dict[bytes, Example]]) -> None:
        if not pieces:
            return
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        done = 0
        with progress("Encoding", sum(map(len, pieces.values())), "texts") as update:
            # Trials that start together divide the work: each first takes the pieces that no other is busy with.
            for wait in (False, True):
                for path in list(pieces):
                    try:
                        with FileLock(self._folder / f".lock-{path.name[:2]}").acquire(blocking=wait):
                            self._load(path, pieces[path])
                    except Timeout:
                        continue
                    done += len(pieces.pop(path))
                    update(done)

    def _load(self, path: Path, piece: dict[bytes, Example]) -> None:
        network = self._network
        try:
            os.utime(path)
            states = np.load(path, mmap_mode="r")
        except FileNotFoundError, EOFError, ValueError:  # Missing, empty or cut short.
            batches = inference_batches(piece.values(), network.device)
            computed = torch.cat(parallel_map(self._encode, batches, network.device))
            np.save(content := io.BytesIO(), computed.numpy())  # Given a file, NumPy does not say why a write failed.
            write_bytes(path, content.getvalue())
            states = np.load(path, mmap_mode="r")
            self._evict()
        ends = np.cumsum([len(example.ids) for example in piece.values()])
        self._states.update(zip(piece, np.split(np.asarray(states), ends[:-1]), strict=True))

    def _encode(self, batch: Batch) -> torch.Tensor:
        with self._network.autocast():
            return self._network.encoder.frozen(batch).half().cpu()

    def _evict(self) -> None:
        """Delete the least recently used pieces. A process that has one mapped can still read it."""
        room = self._limit
        with FileLock(self._folder / ".lock-evict"):
            files = [(path.stat(), path) for path in self._folder.glob("[0-9a-f]*.npy")]
            for stat, path in sorted(files, key=lambda file: -file[0].st_mtime):
                if (room := room - stat.st_size) < 0:
                    path.unlink()


def _key(example: Example) -> bytes:
    return repr(example.lengths).encode() + example.ids.tobytes()
