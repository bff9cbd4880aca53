"""Many training runs at once, with Ray Tune."""
