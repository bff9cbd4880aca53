"""Grouping and prefetching the items of an iterable."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def groups_within[Item](budget: int, items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Consecutive items whose sizes add up to at most `budget`. A larger item is a group by itself."""
    group: list[Item] = []
    total = 0
    for item in items:
        item_size = size(item)
        if group and total + item_size > budget:
            yield group
            group, total = [], 0
        group.append(item)
        total += item_size
    if group:
        yield group


def prefetch[Item](items: Iterable[Item], depth: int, timeout_seconds: float | None = None) -> Iterator[Item]:
    """`items` in order, of which a thread starts to make the first `depth` at once."""
    pool, source = ThreadPoolExecutor(1), iter(items)

    def make() -> Item | None:
        return next(source, None)

    def arrivals() -> Iterator[Item]:
        try:
            while (item := coming.popleft().result(timeout_seconds)) is not None:
                coming.append(pool.submit(make))
                yield item
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    coming = deque(pool.submit(make) for _ in range(depth))
    return arrivals()
