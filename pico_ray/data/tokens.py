"""Tokenised texts. Ray Data's tasks make them, so this module does without torch."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from pico_ray.data.word_features import Words, find_words

NO_FOLD = -1


@dataclass(slots=True)
class Example:
    ids: NDArray[np.int32]
    """The tokens of all its windows, each window with its own [CLS] and [SEP]."""
    lengths: list[int]
    """Tokens per window."""
    labels: list[int] = field(default_factory=list)
    """The outputs that should be positive."""
    aspects: Sequence[str] = ()
    """The aspects that count in the loss."""
    fold: int = NO_FOLD
    """The member of the head that must not learn from it."""
    offsets: NDArray[np.int32] | None = None
    """Each token's range of characters, where evidence is wanted."""
    states: NDArray[np.float16] | None = None
    """The frozen layers' output, where it is cached."""
    words: Words | None = None
    """Where the span head is to read it."""
    spans: NDArray[np.int32] | None = None
    """What the span head should mark, as `Words.covering` gives it."""


class Windower:
    """Tokenises texts into windows of even length, so that no word is lost and no window is a mere scrap."""

    def __init__(self, tokenizer: Any, window: int) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        probe = self._tokenizer.encode("a")
        own = [place for place, special in enumerate(probe.special_tokens_mask) if not special]
        self._before, self._after = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
        self._room = window - len(self._before) - len(self._after)

    def __call__(self, texts: Sequence[str], offsets: bool = False) -> list[Example]:
        # "[SEP]" in a user's text is text. Pickling drops this flag, so it is set on each call.
        self._tokenizer.encode_special_tokens = True
        encode = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
        return [
            self._example(encoding, offsets)
            for start in range(0, len(texts), 1024)
            for encoding in encode(list(texts[start : start + 1024]), add_special_tokens=False)
        ]

    def identity(self) -> str:
        """All that decides the tokens. The parts of a tokeniser's JSON come in no fixed order."""
        return json.dumps([json.loads(self._tokenizer.to_str()), self._room], sort_keys=True)

    def with_words(self, texts: Sequence[str]) -> list[Example]:
        examples = self(texts, offsets=True)
        for text, example in zip(texts, examples, strict=True):
            assert example.offsets is not None
            example.words = find_words(text, example.offsets)
        return examples

    def _example(self, encoding: Any, offsets: bool) -> Example:
        windows = max(1, math.ceil(len(encoding) / self._room))
        cuts = list(itertools.pairwise(len(encoding) * number // windows for number in range(windows + 1)))

        def framed(items: list[Any], before: list[Any], after: list[Any]) -> NDArray[np.int32]:
            return np.array([item for a, b in cuts for item in before + items[a:b] + after], np.int32)

        lengths = [b - a + len(self._before) + len(self._after) for a, b in cuts]
        example = Example(framed(encoding.ids, self._before, self._after), lengths)
        if offsets:
            example.offsets = framed(encoding.offsets, [(0, 0)] * len(self._before), [(0, 0)] * len(self._after))
        return example
