"""What the entries hold, without regard to any earlier run: round groups, others, or none."""

from typing import NamedTuple

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.limits import MAX_NARROW_FEATURES
from birchdb.methods.auto.round import crowding, lead_over_chance
from birchdb.methods.auto.segments import segment_centers, segment_count
from birchdb.methods.graph.choice import Groups, Ladder
from birchdb.methods.graph.method import in_range
from birchdb.methods.graph.survey import Survey
from birchdb.methods.interface import Request, Structure
from birchdb.methods.kmeans import method as kmeans
from birchdb.methods.kmeans.lloyd import Solution
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.outliers import find_outliers
from birchdb.methods.shared.overlap import hosts, without_gaps
from birchdb.methods.shared.sums import merge_entries

CLEAR = 0.22  # The least mean evidence for the graph's groups.
VALLEY = 0.55  # The most crowding that a typical round cluster has on its border.
_LENIENT, _MOST_LENIENT = 1.25, 1.5
_GREAT_LEAD = 0.1
_CLUMPED = 0.2
_ANY_WORTH = 0.06
_OWN_EVIDENCE = 0.3
_LARGE = 0.05
_SAME, _ALIKE, _AKIN = 0.985, 0.95, 0.88  # Shares of the weight on which two answers agree.


class Answer(NamedTuple):
    structure: Structure
    labels: Ints
    is_outlier: Flags | None = None  # Those that moved no centre.
    centers: Floats | None = None  # Where they are not the clusters' means.
    k_scores: dict[int, float] | None = None

    @property
    def k(self) -> int:
        return int(self.labels.max()) + 1


def choose(survey: Survey, request: Request) -> Answer:
    ladder, (low, high) = Ladder(survey), request.bounds
    groups, seed = ladder.best(), request.seed
    free = _by_kmeans(survey, groups, Request(seed=seed)) or _by_graph(survey, groups)
    if free is None:
        return segments(survey, request)
    if low <= free.k <= high:
        return free
    # The range rules the natural number out. Another peak may lie within it; else come closest.
    if free.structure == "graph":
        return Answer("graph", in_range(ladder, groups, request).labels)
    if low < high:
        found = _by_kmeans(survey, None, Request(k_range=(low, high), seed=seed))
        if found and low < found.k < high:
            return found
    cut = kmeans.cluster(survey.entries, Request(k=int(np.clip(free.k, low, high)), seed=seed))
    return Answer("round", cut.labels, cut.is_outlier)


def segments(survey: Survey, request: Request) -> Answer:
    entries = survey.entries
    centers = segment_centers(entries, segment_count(entries, request))
    labels = nearest(entries.mean, centers)[0]
    if not np.bincount(labels, minlength=len(centers)).all():
        return Answer("segments", Solution.around(entries, centers).labels)
    return Answer("segments", labels, centers=centers)


def around_means(survey: Survey, labels: Ints, steps: int) -> Answer:
    """The round clusters that lie where these do."""
    entries, k = survey.entries, int(labels.max()) + 1
    is_outlier = find_outliers(entries, k)
    is_outlier &= (
        np.bincount(labels, entries.n * is_outlier) < np.bincount(labels, entries.n) / 2
    )[labels]
    inliers = entries[~is_outlier]
    centers = merge_entries(inliers, labels[~is_outlier], k).mean
    centers = Solution.around(inliers, centers).settle(0.002, steps).centers
    return Answer("round", without_gaps(nearest(entries.mean, centers)[0]), is_outlier)


def agreement(survey: Survey, labels: Ints, groups: Groups) -> float:
    """The share of the weight that `labels` keep within the groups; 0 if a clear one is lost."""
    home = hosts(labels, groups.labels, survey.shares)[0]
    found = np.bincount(groups.labels, survey.shares * (home[labels] == groups.labels))
    matters = (groups.evidence >= _OWN_EVIDENCE) | (groups.shares >= _LARGE)
    is_lost = matters & (found < groups.shares / 2)
    return 0.0 if is_lost.any() else float(found.sum())


def has_valleys(survey: Survey, answer: Answer, leniency: float = 1) -> bool:
    """Most borders lie in valleys, and few run through a dense place."""
    kept = slice(None) if answer.is_outlier is None else ~answer.is_outlier
    crowded = crowding(survey.blurred[kept], without_gaps(answer.labels[kept]))
    return bool(np.median(crowded) <= leniency * VALLEY and np.mean(crowded > 1) <= leniency - 0.9)


def _by_kmeans(survey: Survey, groups: Groups | None, request: Request) -> Answer | None:
    """k-means with its own choice of k, if those clusters are real and leave no group out."""
    rival = groups if groups and groups.clarity >= CLEAR else None
    is_wide = survey.entries.mean.shape[1] > MAX_NARROW_FEATURES
    # The search is slow on wide data, where it can only improve on groups of a few entries each.
    if rival and is_wide and np.median(survey.thinness) < _CLUMPED:
        return None
    found = kmeans.cluster(survey.entries, request)
    answer = Answer("round", found.labels, found.is_outlier, k_scores=found.k_scores)
    if rival and agreement(survey, found.labels, rival) < _AKIN:
        return None
    if answer.k == 1 or not has_valleys(survey, answer, 1 if rival else _MOST_LENIENT):
        return None
    # Among hundreds of clusters in many dimensions, entries that mix two of them fill the valleys.
    inliers = ~found.is_outlier
    lead = lead_over_chance(survey.blurred[inliers], found.labels[inliers], request.seed)
    return answer if lead > (0 if has_valleys(survey, answer, _LENIENT) else _GREAT_LEAD) else None


def _by_graph(survey: Survey, groups: Groups) -> Answer | None:
    """Centres are the simpler model, so they are used wherever they can say the same."""
    if groups.worth < _ANY_WORTH:
        return None
    answer, is_clear = around_means(survey, groups.labels, 30), groups.clarity >= CLEAR
    agreed = agreement(survey, answer.labels, groups)
    if is_clear and agreed >= _SAME:
        return answer
    # On wide data, labelling by entries is dear enough to put up with more difference.
    is_wide = survey.entries.mean.shape[1] > MAX_NARROW_FEATURES
    if is_wide and agreed >= _AKIN and has_valleys(survey, answer):
        return answer
    if agreed >= (_ALIKE if is_clear else _AKIN) and has_valleys(survey, answer, _LENIENT):
        return answer
    return Answer("graph", groups.labels) if is_clear else None
