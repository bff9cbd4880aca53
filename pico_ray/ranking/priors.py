"""Concepts without training records: the aspect of each, and how likely one of its kind is to be a label at all."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pico_ray.ranking.arrays import Flags, Floats, Ints
from pico_ray.vocabulary import Concept, Vocabulary

_PARENT_WEIGHT = 5
"""A branch's share is smoothed with its parent's, as if from this many more concepts."""
_POWERS = np.linspace(1, 4, 13, dtype=np.float32)
_THESAURUS_POWER = 3


class Priors(NamedTuple):
    """Arrays with a row per concept."""

    aspects: Ints
    log_shares: Floats
    """Of the concepts of its kind, the share that are trained."""
    named: Flags
    """Its row named the aspect, as a general thesaurus would not."""

    def offsets(self) -> Floats:
        """What is added to an untrained concept's logit, where no records can tell."""
        return np.where(self.named, self.log_shares, _THESAURUS_POWER * self.log_shares)

    def fitted_offsets(self, concepts: Ints, logits: Floats, right: Flags) -> Floats:
        """With the power of the share that best explains these candidates, each of which was untrained."""
        offsets, groups = self.offsets(), 2 * self.aspects + self.named
        for group in np.unique(groups[concepts]):
            own = groups[concepts] == group
            # Concepts that a user names for an aspect, and that are never right, are new since the labelling.
            if right[own].any() or not self.named[concepts[own][0]]:
                tried = logits[own] + _POWERS[:, None] * self.log_shares[concepts[own]]
                power = _POWERS[(np.logaddexp(0, tried) - tried * right[own]).sum(1).argmin()]
                offsets[groups == group] = power * self.log_shares[groups == group]
        return offsets


def estimate_priors(vocabulary: Vocabulary, vectors: Tensor, known: int) -> Priors:
    """For the trained concepts, followed by those after the first `known`. `vectors` has all their names."""
    outputs = vocabulary.output_count
    rows = np.r_[:outputs, known : len(vocabulary.concepts)].tolist()
    concepts = [vocabulary.concepts[row] for row in rows]
    aspects = aspects_by_name(vocabulary, concepts, vectors[rows])
    named = np.array([concept.aspect is not None for concept in concepts])
    trained = np.bincount(aspects[:outputs])
    shares = trained[aspects] / np.where(named, np.bincount(aspects[named])[aspects], np.bincount(aspects)[aspects])
    if any(concept.tree_numbers for concept in concepts[:outputs]):
        by_aspect = _shares_by_branch(concepts, aspects[:outputs])
        placed = np.array([bool(concept.tree_numbers) for concept in concepts])
        aspects = np.where(placed & ~named, by_aspect.argmax(1), aspects)
        own = by_aspect[np.arange(len(rows)), aspects]
        shares = np.where(placed & (own > 0), own, shares)
    return Priors(aspects, np.log(shares).astype(np.float32), named)


def aspects_by_name(vocabulary: Vocabulary, concepts: Sequence[Concept], vectors: Tensor) -> Ints:
    """A concept that names no aspect joins the one whose trained concepts, which come first, it is most like."""
    numbers = {aspect: number for number, aspect in enumerate(vocabulary.aspects)}
    aspects = np.array([numbers.get(str(concept.aspect), -1) for concept in concepts])
    groups = vectors[: vocabulary.output_count].split(list(vocabulary.outputs.values()))
    if len(groups) == 1:
        return np.zeros_like(aspects)
    for rows in torch.from_numpy(np.flatnonzero(aspects < 0)).split(4096):
        similarity = [(vectors[rows] @ group.T).topk(min(3, len(group))).values.mean(1) for group in groups]
        aspects[rows.numpy()] = torch.stack(similarity).argmax(0).numpy()
    return aspects


def _shares_by_branch(concepts: Sequence[Concept], trained_aspects: Ints) -> NDArray[np.float64]:
    """[concepts, aspects]: the trained share of the others in the concept's branch of the tree, or its best branch."""
    paths = [[_branches(number) for number in concept.tree_numbers] for concept in concepts]
    sizes, trained = Counter[str](), [Counter[str]() for _ in range(trained_aspects.max() + 1)]
    for row, own in enumerate(paths):
        branches = {branch for path in own for branch in path}
        sizes.update(branches)
        if row < len(trained_aspects):
            trained[trained_aspects[row]].update(branches)
    shares = np.zeros((len(concepts), len(trained)))
    for aspect, counts in enumerate(trained):
        for row, own in enumerate(paths):
            itself = int(row < len(trained_aspects) and trained_aspects[row] == aspect)
            for path in own:
                share = counts[""] / sizes[""]
                for branch in path[1:]:
                    share = (counts[branch] - itself + _PARENT_WEIGHT * share) / (sizes[branch] - 1 + _PARENT_WEIGHT)
                shares[row, aspect] = max(shares[row, aspect], share)
    return shares


def _branches(tree_number: str) -> list[str]:
    """From the root down. In MeSH the first letter is a branch too: "", "C", "C08", "C08.127"."""
    parts = tree_number.split(".")[:20]
    return list(dict.fromkeys(["", tree_number[0], *(".".join(parts[: depth + 1]) for depth in range(len(parts)))]))
