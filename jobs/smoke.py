"""Checks a new cluster by running the demo on its GPUs: `python jobs/smoke.py --out SHARED_DIR --workers 2`.

It fails if it gets none. For a cluster of CPUs, add `--device cpu`.
"""

from pico_ray.demo import main

main(device="cuda")
