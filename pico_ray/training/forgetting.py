"""Taking out of a trained encoder the token vectors that one or two records alone have moved."""

from itertools import batched

import numpy as np
import torch

from pico_ray.config import FEWEST_SHARING
from pico_ray.training.job import Job

_COUNTED_ROWS = 200_000


def forget_rare_tokens(job: Job) -> None:
    """A token's vector moves only if some record has that token, which the original encoder would show anyone."""
    if (first := job.first_token_vectors) is None:
        return
    records, rows = np.zeros(len(first), np.int64), job.data.rows
    for numbers in batched(range(min(len(rows), _COUNTED_ROWS)), 4096, strict=False):
        for row in rows.read(np.array(numbers)):
            records[row["ids"]] += 1
    for example in job.artificial:
        records[example.ids] = FEWEST_SHARING
    table, rare = job.network.encoder.token_vectors(), torch.from_numpy(records < FEWEST_SHARING)
    table.data[rare] = first[rare].to(table.device)
