"""Knowing a cluster that comes back, so that it gets its own id again."""

from typing import Any

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.methods.shared.nearest import nearest
from birchdb.runs.ids import Link
from birchdb.summaries.leaves import Profiles

_ALIKE = 0.5  # Of a radius: how much the centre and the spread may have changed together.
_ROUNDING = 1e-9


def with_returned(
    ids: Ints, links: list[Link], retired_ids: Ints, first_new_id: int
) -> tuple[Ints, list[Link]]:
    """Clusters that have a new id take their `retired_ids`, where those are not -1."""
    is_new = ids >= first_new_id
    back, still_new = is_new & (retired_ids >= 0), is_new & (retired_ids < 0)
    renamed = dict(zip(ids[back].tolist(), retired_ids[back].tolist(), strict=True))
    returned = set(renamed)
    renamed |= {old: new for new, old in enumerate(sorted(ids[still_new].tolist()), first_new_id)}

    def follow(link: Link) -> Link:
        if link.to_cluster in returned and link.event == "born":
            link = link._replace(event="returned")
        return link._replace(to_cluster=renamed.get(link.to_cluster, link.to_cluster))

    return np.array([renamed.get(each, each) for each in ids.tolist()]), list(map(follow, links))


def recognise(retired: list[dict[str, Any]], profiles: Profiles, factors: Floats | None) -> Ints:
    """For each cluster, the id of the retired one that it is, or -1. `retired` is newest first.

    Categorical clusters, which have no `factors`, are known by their most common values.
    """
    found = np.full(len(profiles["center"]), -1)
    if factors is None:
        ids = {str(each["center"]): each["cluster_id"] for each in reversed(retired)}
        return np.array([ids.pop(str(center), -1) for center in profiles["center"]])
    retired = [each for each in retired if len(each["center"]) == len(factors)]
    retired = [each for each in retired if None not in each["center"]]  # From before a rebuild.
    if not retired:
        return found
    scale = np.tile(factors, 2)
    now = np.hstack([profiles["center"], profiles["spread"]]) * scale
    then = np.array([each["center"] + each["spread"] for each in retired]) * scale
    heirs, gaps = nearest(then, now)
    radii = np.linalg.norm(then[:, len(factors) :], axis=1)
    is_alike = gaps <= _ALIKE * radii + _ROUNDING * np.abs(then).max(axis=1)
    for place in np.argsort(gaps, kind="stable")[::-1]:  # The closest is written last.
        if is_alike[place]:
            found[heirs[place]] = retired[place]["cluster_id"]
    return found
