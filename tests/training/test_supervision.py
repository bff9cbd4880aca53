import pytest

from pico_ray.errors import UserError
from pico_ray.training.events import Saved, Started, as_plain
from pico_ray.training.ray_train.supervision import Losses

LOST = {"lost": "its node ran out of memory."}


def test_only_losses_with_no_checkpoint_in_between_count_against_restarts():
    losses = Losses(restarts=1)
    for message in (LOST, as_plain(Saved(5, {}, False, None)), LOST, as_plain(Started(9)), LOST, as_plain(Started(9))):
        losses.see(message)
    with pytest.raises(UserError, match=r"lost 2 time\(s\) in a row, and restarts is 1. The last: its node ran out"):
        losses.see(LOST)
