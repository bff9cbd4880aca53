"""Going through records more than once, without holding them in memory or reading their files again."""

import itertools
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path

GROUP = 256  # As many as `Tagger.tag` takes at once, so the command gives the very scores that it does.


class Spool[T]:
    """Items in a scratch file. Only the object that wrote the file reads it, so nothing foreign is unpickled."""

    def __init__(self, items: Iterable[T], path: Path) -> None:
        self.path, self.count = path, 0
        self.starts: list[int] = []
        path.touch(0o600, exist_ok=False)
        with path.open("wb") as file:
            for group in map(list, itertools.batched(items, GROUP, strict=False)):
                self.starts.append(file.tell())
                self.count += len(group)
                pickle.dump(group, file)

    def group(self, number: int) -> list[T]:
        with self.path.open("rb") as file:
            file.seek(self.starts[number])
            return pickle.load(file)

    def groups(self, first: int = 0) -> Iterator[list[T]]:
        return map(self.group, range(first, len(self.starts)))

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(self.groups())
