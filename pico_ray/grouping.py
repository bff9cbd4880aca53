"""Cutting a sequence into groups of bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def runs_within(budget: int, items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Consecutive items whose sizes add up to at most `budget`. A larger item is a run by itself."""
    run: list[Item] = []
    total = 0
    for item in items:
        item_size = size(item)
        if run and total + item_size > budget:
            yield run
            run, total = [], 0
        run.append(item)
        total += item_size
    if run:
        yield run
