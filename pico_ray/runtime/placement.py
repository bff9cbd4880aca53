"""What a Ray cluster can give, counting the nodes that its autoscaler may add, and getting it to give that."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from pico_ray.console import say, waiting
from pico_ray.errors import UserError
from pico_ray.runtime import cluster

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup

    from pico_ray.config import Config

Node = dict[str, float]
"""Its resources."""
_SECONDS_TO_RELEASE = 10
_THREADS_BESIDE_A_GPU = 8


@dataclass(frozen=True)
class Plan:
    """How many workers, trials or tasks run at once, and what each gets."""

    count: int
    cpus: int = 1
    gpus: float = 0.0

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}

    def threads(self, neighbours: int = 1) -> int:
        """For one of `neighbours` workers on this machine. A node may offer Ray more CPUs than it has."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(1, min(self.cpus, cores // neighbours))


@dataclass(frozen=True)
class Capacity:
    present: list[Node]
    head: list[Node] = field(default_factory=list)
    addable: list[Node] = field(default_factory=list)
    """Each worker node that the autoscaler may start. It runs at most `max_workers` of them together."""
    max_workers: int = 0
    known: bool = True
    """False where nodes of any kind may yet join."""

    @property
    def nodes(self) -> list[Node]:
        return self.present + self.addable

    def room_now(self, cpus: int = 1, gpus: float = 0.0) -> int:
        return sum(_slots(node, cpus, gpus) for node in self.present)

    def room(self, cpus: int = 1, gpus: float = 0.0) -> int:
        """The most workers of this size that the cluster could hold."""
        best = sorted((_slots(node, cpus, gpus) for node in self.addable), reverse=True)[: self.max_workers]
        return max(self.room_now(cpus, gpus), sum(best) + sum(_slots(node, cpus, gpus) for node in self.head))

    def without_gpus(self) -> Capacity:
        kinds = (self.present, self.head, self.addable)
        present, head, addable = ([node for node in nodes if not node.get("GPU")] for nodes in kinds)
        return Capacity(present, head, addable, self.max_workers, self.known)


def _slots(node: Node, cpus: int, gpus: float) -> int:
    on_cpus = int(node.get("CPU", 0)) // cpus
    return min(on_cpus, int(node.get("GPU", 0)) * int(1 / gpus + 1e-9)) if gpus else on_cpus


def capacity() -> Capacity:
    """Open-source Ray has no call that gives the node types, but `ray up` leaves them in a file on the head."""
    import ray

    present = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not cluster.is_given():
        return Capacity(present)
    file = Path.home() / "ray_bootstrap_config.yaml"
    launcher = (yaml.safe_load(file.read_bytes()) if file.exists() else None) or {}
    if "available_node_types" not in launcher:
        return Capacity(present, known=False)
    head = [node for node in present if "node:__internal_head__" in node]
    addable = [
        kind.get("resources", {})
        for kind in launcher["available_node_types"].values()
        for _ in range(kind.get("max_workers", 0))
    ]
    return Capacity(present, head, addable, launcher.get("max_workers", len(addable)))


def uses_gpus(device: str, offered: Capacity) -> bool:
    return device == "cuda" or (device == "auto" and any(node.get("GPU") for node in offered.nodes))


def plan(config: Config, offered: Capacity, wanted: int | None, useful: int | None = None) -> Plan:
    """Place `wanted` workers, or with None as many as fit, up to `useful`. Refuse what the cluster could never give."""
    gpus = config.gpus_per_worker if uses_gpus(config.device, offered) else 0.0
    if not gpus and offered.without_gpus().room() >= (wanted or 1):
        offered = offered.without_gpus()
    most = offered.room(1, gpus)
    count = wanted or max(1, min(most, useful or most))
    if count > most and offered.known:
        need = f"a CPU and {gpus:g} GPU" if gpus else "a CPU"
        raise UserError(
            f"{count} worker(s) need {need} each, but Ray can give at most {offered.room()} CPUs "
            f"and {offered.room(1, 1.0)} GPUs."
        )
    # A worker on a GPU leaves the node's other CPUs to Ray Data. One on CPUs takes all that it can.
    sizes = [] if gpus else range(1, int(max(node.get("CPU", 0) for node in offered.nodes)) + 1)
    return Plan(count, max((cpus for cpus in sizes if offered.room(cpus) >= count), default=1), gpus)


def acquire(config: Config, wanted: int | None, useful: int | None = None) -> Plan:
    """Plan, wait for the nodes, and make sure that torch can use their GPUs."""
    chosen = plan(config, capacity(), wanted, useful)
    say(f"Using {chosen.count} worker(s) on {'GPUs' if chosen.gpus else 'CPUs'}.")
    grow(chosen, config.wait_minutes, exactly=bool(wanted))
    if chosen.gpus:
        from pico_ray.runtime.hardware import choose_device

        with waiting("Checking the GPUs"):
            run_alone(chosen, config.wait_minutes, lambda: choose_device("cuda").type)
    return chosen


def cpus_for_data() -> int | None:
    """The most that work on data should ask for, so that it starts no node with GPUs. None where that is unknown."""
    offered = capacity()
    if not offered.known:
        return None
    return max(offered.room_now(), offered.without_gpus().room()) or offered.room()


def room_for(chosen: Plan) -> int:
    """How many of its workers the nodes that are there now could hold."""
    return capacity().room_now(chosen.cpus, chosen.gpus)


def grow(chosen: Plan, wait_minutes: float, exactly: bool) -> None:
    """Ask the autoscaler for what is missing. Wait for all of it if `exactly`, or else for the first new node."""
    if (before := room_for(chosen)) >= chosen.count:
        return
    needed, deadline = chosen.count if exactly else before + 1, time.monotonic() + 60 * wait_minutes
    activity = f"Waiting for the cluster to have room for {chosen.count} worker(s)"
    say(f"{activity}; it has room for {before}.")
    # It is never used. Unlike `request_resources`, it does not replace what other jobs have asked for.
    with reserving([chosen.resources] * chosen.count), waiting(activity):
        while room_for(chosen) < needed:
            if time.monotonic() > deadline:
                raise no_room(chosen.count, wait_minutes)
            time.sleep(1)


@contextlib.contextmanager
def reserving(bundles: list[dict[str, float]]) -> Iterator[PlacementGroup]:
    """A placement group. The block ends once the cluster knows that it is gone.

    A request that came sooner would seem to find the nodes full, and the autoscaler would start more.
    """
    import ray

    group = ray.util.placement_group(bundles)
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)
    deadline = time.monotonic() + _SECONDS_TO_RELEASE
    while time.monotonic() < deadline and any(name.endswith(group.id.hex()) for name in ray.available_resources()):
        time.sleep(0.1)


def no_room(workers: int, wait_minutes: float) -> UserError:
    return UserError(
        f"The cluster had no room for {workers} worker(s) within wait_minutes ({wait_minutes:g}). "
        "See `ray status`, or lower --workers."
    )


def run_alone[Result](chosen: Plan, wait_minutes: float, function: Callable[[], Result]) -> Result:
    """Call it with one worker's share of a GPU, which this node may lack. Work for CPUs stays in this process."""
    if not chosen.gpus:
        return function()
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    def task() -> Result:
        import torch

        torch.set_num_threads(Plan(1, _THREADS_BESIDE_A_GPU).threads())
        return function()

    with reserving([chosen.resources]) as place:
        if not place.wait(60 * wait_minutes):
            raise no_room(1, wait_minutes)
        options: dict[str, Any] = {"scheduling_strategy": PlacementGroupSchedulingStrategy(place)}
        with cluster.user_errors():
            return ray.get(ray.remote(num_gpus=chosen.gpus, **options)(task).remote())
