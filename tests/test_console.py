from unittest.mock import Mock

from pico_ray import console


def test_the_rate_leaves_out_a_restart_and_the_batches_that_it_lost(monkeypatch, capfd):
    clock = Mock(return_value=0)
    monkeypatch.setattr(console, "time", Mock(monotonic=clock))
    monkeypatch.setattr(console, "_last_shown", 0)
    with console.progress("Training", 100, "batches") as update:
        for started_at, checkpoint in [(0, 0), (400, 10)]:
            clock.return_value = started_at
            update(checkpoint, starting=True)
            for seconds, batches in [(60, 1), (100, 21)]:
                clock.return_value = started_at + seconds
                update(checkpoint + batches)
    assert capfd.readouterr().err.splitlines() == [
        "Training: 21 of 100 batches, 0.5 batches/s, 0:02:38 left",
        "Training: 31 of 100 batches, 0.5 batches/s, 0:02:18 left",
    ]
