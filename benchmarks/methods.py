"""Time each phase 3 method beside the fastest peer that has it, on the same centres.

    python -m benchmarks.methods [--methods ward cure] [--entries 5000] [--features 2]

birchdb's time includes the cut, the outlier limits and, past a method's size, condensing. The
peers of the linkages only build the hierarchy. The exit status is 1 if a target is missed.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from multiprocessing.connection import Connection

import fastcluster
import genieclust
import kmedoids
import numpy as np
from pyclustering.cluster.bsas import bsas
from pyclustering.cluster.cure import cure
from sklearn.metrics import euclidean_distances

from benchmarks.harness import stream, take_turns
from birchdb.cf.features import Features
from birchdb.methods.interface import Entries, Request
from birchdb.methods.registry import METHOD_NAMES, find_method
from birchdb.tree.condensing import condensed

K = 10
PEER_MATRIX_BYTES = 2**30
QUICK_SECONDS = 0.5  # A slower peer runs only once.
WARD_ENTRIES, WARD_FACTOR = 5_000, 10


def leader_threshold(centres: np.ndarray) -> float:
    """Wide enough for one unit-variance blob."""
    return 2 + 1.5 * centres.shape[1] ** 0.5


def peers(method: str, centres: np.ndarray) -> dict[str, Callable[[], object]]:
    """The peers that have this method, less those whose distance matrix would be too large."""
    found: dict[str, Callable[[], object]] = {}
    matrix_fits = 8 * len(centres) ** 2 <= PEER_MATRIX_BYTES
    if method in ("single", "complete", "average", "centroid", "ward") and matrix_fits:
        found["fastcluster"] = lambda: fastcluster.linkage(centres, method)
    if method in ("single", "centroid", "ward"):
        found["fastcluster vector"] = lambda: fastcluster.linkage_vector(centres, method)
    if method == "single":
        found["genieclust"] = lambda: genieclust.Genie(K, gini_threshold=1.0).fit(centres)
    if method == "kmedoids" and matrix_fits:
        found["kmedoids"] = lambda: kmedoids.fasterpam(
            euclidean_distances(centres), K, random_state=0
        )
    if method in ("cure", "leader"):
        rows, threshold = centres.tolist(), leader_threshold(centres)
        found["pyclustering"] = lambda: (
            cure(rows, K, 10, 0.3) if method == "cure" else bsas(rows, len(rows), threshold)
        ).process()
    return found


def run_birchdb(name: str, centres: np.ndarray) -> None:
    count, width = centres.shape
    method = find_method(name)
    summary = Entries(np.ones(count), centres, np.zeros(count))
    if count > method.max_entries(width):
        chunks = [Features.of_points(centres)]
        fewer, _ = condensed(chunks, np.ones(width), method.max_entries(width))
        summary = Entries(fewer.n, fewer.mean, fewer.ssd.sum(axis=1))
    by_distance = Request(distance_threshold=leader_threshold(centres))
    method.cluster(summary, by_distance if name == "leader" else Request(k=K))


def _probe(method: str, peer: str, centres: np.ndarray, pipe: Connection) -> None:
    work = peers(method, centres)[peer]
    pipe.send("started")
    pipe.send(take_turns({peer: work}, 1)[peer].median)


def time_capped(method: str, peer: str, centres: np.ndarray, cap: float) -> float:
    """One run's seconds, in a process of its own that is stopped at `cap`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["genieclust", "kmedoids", "birchdb.tree.condensing"])
    ours, theirs = context.Pipe()
    child = context.Process(target=_probe, args=(method, peer, centres, theirs))
    child.start()
    theirs.close()
    try:
        ours.recv()
        return min(ours.recv(), cap) if ours.poll(cap) else cap
    finally:
        child.kill()
        child.join()


def measure(method: str, centres: np.ndarray, cap: float) -> dict[str, float]:
    """Seconds for birchdb, for each peer and, where it is the yardstick, for birchdb's ward."""
    contestants = {"birchdb": partial(run_birchdb, method, centres)}
    if len(centres) == WARD_ENTRIES:
        contestants["ward"] = partial(run_birchdb, "ward", centres)
    take_turns(contestants, 1)  # Loads the compiled code.
    small, seconds = len(centres) <= 1000, {}
    for peer, work in peers(method, centres).items():
        seconds[peer] = 0 if small else time_capped(method, peer, centres, cap)
        if seconds[peer] < min(QUICK_SECONDS, cap):
            contestants[peer] = work
    timings = take_turns(contestants, 15 if small else 3)
    return seconds | {name: timing.median for name, timing in timings.items()}


def main() -> int:
    names = [name for name in METHOD_NAMES if name not in ("auto", "kmeans", "gmm", "hdbscan")]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--methods", nargs="+", choices=names, default=names)
    parser.add_argument("--entries", nargs="+", type=int, default=[500, 5_000, 50_000])
    parser.add_argument("--features", nargs="+", type=int, default=[2, 64])
    parser.add_argument("--cap", type=float, default=3, help="seconds until a peer is stopped")
    options = parser.parse_args()

    print("| Entries | Features | Method | ms | Fastest peer | Peer's ms | Speed-up | Times ward |")
    print("| ---: | ---: | --- | ---: | --- | ---: | ---: | ---: |")
    misses = []
    for count, width, method in product(options.entries, options.features, options.methods):
        seconds = measure(method, stream("blobs", count, width), options.cap)
        ours, ward = seconds.pop("birchdb"), seconds.pop("ward", None)
        case, against = f"{method} at {count:,} x {width}", "none | |"
        if seconds:
            peer = min(seconds, key=seconds.__getitem__)
            over = "> " * (seconds[peer] == options.cap)
            against = f"{peer} | {over}{seconds[peer] * 1e3:.2f} | {over}{seconds[peer] / ours:.1f}"
            if seconds[peer] < ours:
                misses.append(f"{case} was not shown to beat {peer}")
        if ward and ours > WARD_FACTOR * ward:
            misses.append(f"{case} takes over {WARD_FACTOR} times ward's time")
        note = " (condensed)" * (count > find_method(method).max_entries(width))
        times_ward = f"{ours / ward:.1f}" if ward else ""
        row = f"{count:,} | {width} | {method}{note} | {ours * 1e3:.2f} | {against} | {times_ward}"
        print(f"| {row} |", flush=True)
    print("", *misses or ["Every target is met."], sep="\n")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
