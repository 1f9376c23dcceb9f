"""What the benchmarks share: seeded data, and a timer that lets the contestants take turns."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

STREAMS = ("blobs", "uniform", "sorted", "drifting")


def stream(
    kind: str, rows: int, features: int, dtype: str = "float64", seed: int = 0
) -> np.ndarray:
    """Uniform noise, or 50 unit-variance blobs: shuffled, one after another, or on the move."""
    random = np.random.default_rng(seed)
    if kind == "uniform":
        return random.random((rows, features)).astype(dtype, copy=False)
    spread = 100 if features <= 3 else 10
    centres = random.uniform(-spread, spread, (50, features))
    blob = random.integers(0, len(centres), rows)
    if kind == "sorted":
        blob.sort()
    points = random.standard_normal((rows, features))
    points += centres[blob]
    if kind == "drifting":
        heading = random.standard_normal(features)
        points += np.outer(np.linspace(0, 50, rows), heading / np.linalg.norm(heading))
    return points.astype(dtype, copy=False)


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    result: Any = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def times_faster_than(self, other: "Timing") -> float:
        """The median of the rounds' ratios, which a passing load on the machine barely moves."""
        return statistics.median(
            theirs / ours for ours, theirs in zip(self.seconds, other.seconds, strict=True)
        )


def take_turns(contestants: Mapping[str, Callable[[], Any]], rounds: int = 3) -> dict[str, Timing]:
    """Time each contestant once a round, and keep its last result."""
    timings = {name: Timing() for name in contestants}
    for _ in range(rounds):
        for name, work in contestants.items():
            start = time.perf_counter()
            result = work()
            timings[name].seconds.append(time.perf_counter() - start)
            timings[name].result = result
    return timings
