import pytest
import torch
import torch.nn.functional as F

from pico_ray.data.examples import example_records
from pico_ray.model.batch import Batch


def test_the_loss_is_binary_cross_entropy_over_annotated_aspects_and_other_folds(make_job):
    rows = example_records(20, 1)
    job = make_job([{k: v for k, v in row.items() if k != "outcome" or n % 2} for n, row in enumerate(rows)])
    job.place(torch.device("cpu"))
    network, examples = job.network.eval(), job.examples_in_memory()
    batch, concepts = Batch(examples, network.device), job.data.vocabulary.concepts
    logits = network.head(network.encode(batch), batch, 0.0)
    targets = torch.tensor([[float(n in e.labels) for n in range(len(concepts))] for e in examples])
    counted = [[[e.fold != m and c.aspect in e.aspects for c in concepts] for e in examples] for m in range(5)]
    losses = F.binary_cross_entropy_with_logits(logits, targets.expand_as(logits), reduction="none")
    assert network(batch).item() == pytest.approx(losses[torch.tensor(counted)].sum().item(), rel=1e-5)
