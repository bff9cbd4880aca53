"""`pico-ray share` for `ray job submit`. It takes the same options."""

from pico_ray.cli import main

main("share")
