"""Seeded planning problems, with the pod sizes of cloud instance types and typical Ray task sizes."""

from collections import Counter
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

GIB = 2**30


class ResourceSize(NamedTuple):
    cpus: float
    gib: float
    gpus: float = 0

    @property
    def price(self) -> float:
        return 0.03 * self.cpus + 0.004 * self.gib + 2.0 * self.gpus

    @property
    def resources(self) -> dict[str, float]:
        amounts = {"CPU": self.cpus, "GPU": self.gpus, "memory": self.gib * GIB}
        return {name: float(amount) for name, amount in amounts.items() if amount}

    def fits_in(self, pod: ResourceSize) -> bool:
        return all(requested <= available for requested, available in zip(self, pod, strict=True))


CPU_PODS = [ResourceSize(cpus, cpus * ratio) for cpus in (2, 4, 8, 16, 32, 64) for ratio in (2, 4, 8)]
GPU_PODS = [
    *(ResourceSize(4, 16, 1), ResourceSize(8, 32, 1), ResourceSize(12, 85, 1), ResourceSize(16, 64, 1)),
    *(ResourceSize(24, 96, 2), ResourceSize(32, 128, 4), ResourceSize(48, 192, 4), ResourceSize(96, 768, 8)),
]
# A value is repeated to give it more weight.
CPU_TASK_CHOICES = ((0.5, 1, 1, 1, 2, 2, 3, 4, 4, 6, 8, 16), (0, 0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64), (0,))
GPU_TASK_CHOICES = ((1, 2, 4, 8), (0, 4, 8, 16, 32, 64), (0.25, 0.5, 1, 1, 1, 2, 4))
GPU_TASK_SHARE = 0.25
FREE_CAPACITY_SHARE = 0.1


@dataclass(frozen=True)
class ProblemInstance:
    groups: list[ResourceSize]
    requests: dict[ResourceSize, int]
    nodes: list[tuple[int, ResourceSize]]
    """Each node's group index and free capacity."""

    def compute_cost(self, launch: dict[str, int]) -> float:
        return sum(size.price * launch.get(format_group_name(index), 0) for index, size in enumerate(self.groups))


def format_group_name(index: int) -> str:
    return f"g{index}"


def generate_instance(
    seed: int, *, requests: int, shapes: int, groups: int, nodes: int = 0, gpus: bool = True
) -> ProblemInstance:
    random = Random(seed)
    gpu_groups = max(1, groups // 3) if gpus else 0
    pods = random.sample(CPU_PODS, groups - gpu_groups) + random.sample(GPU_PODS, gpu_groups)
    random.shuffle(pods)
    sizes = _generate_task_sizes(random, pods, shapes, gpus)
    weights = [random.expovariate(1) * (GPU_TASK_SHARE if size.gpus else 1) for size in sizes]
    counts = Counter(sizes + random.choices(sizes, weights, k=requests - len(sizes)))
    return ProblemInstance(pods, dict(counts), [_generate_node(random, pods) for _ in range(nodes)])


def generate_small_instance(seed: int, *, gpus: bool) -> ProblemInstance:
    """Generate an empty cluster with 50 to 600 requests of 3 to 12 shapes, and 3 to 8 groups."""
    random = Random(f"size of {seed}")
    requests, shapes, groups = random.randint(50, 600), random.randint(3, 12), random.randint(3, 8)
    return generate_instance(seed, requests=requests, shapes=shapes, groups=groups, gpus=gpus)


def _generate_task_sizes(random: Random, pods: list[ResourceSize], count: int, gpus: bool) -> list[ResourceSize]:
    """Generate up to `count` distinct sizes. A GPU task fits one of the GPU `pods`, and a CPU task a CPU pod."""
    sizes: set[ResourceSize] = set()
    for _ in range(1000 * count):
        choices = GPU_TASK_CHOICES if gpus and random.random() < GPU_TASK_SHARE else CPU_TASK_CHOICES
        size = ResourceSize(*map(random.choice, choices))
        if any(size.fits_in(pod) and bool(pod.gpus) == bool(size.gpus) for pod in pods):
            sizes.add(size)
        if len(sizes) == count:
            break
    return sorted(sizes)


def _generate_node(random: Random, pods: list[ResourceSize]) -> tuple[int, ResourceSize]:
    group = random.randrange(len(pods))
    cpus, gib, gpus = map(int, pods[group])
    if random.random() < FREE_CAPACITY_SHARE:
        return group, ResourceSize(random.randint(1, cpus), random.randint(1, gib), random.randint(0, gpus))
    return group, ResourceSize(0, random.randint(0, gib))
