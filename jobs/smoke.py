"""Checks a new cluster by running the demo on it: `python jobs/smoke.py --out SHARED_DIR --workers 2`."""

from pico_ray.demo import main

main()
