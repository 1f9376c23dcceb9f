"""`auto`: round clusters, communities of any shape, or plain segments, as the data has them."""

from dataclasses import replace

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.methods.auto.fresh import CLEAR, VALLEY, Answer, around_means, choose
from birchdb.methods.auto.later import carried_on
from birchdb.methods.auto.round import crowding
from birchdb.methods.auto.segments import segment_count
from birchdb.methods.graph.choice import Groups
from birchdb.methods.graph.method import by_entries, survey_of
from birchdb.methods.graph.steady import Kept
from birchdb.methods.graph.survey import Survey
from birchdb.methods.interface import Clustering, Entries, Finding, Request
from birchdb.methods.kmeans import method as kmeans
from birchdb.methods.shared.canonical import middle_of
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.outliers import build_clustering, find_outliers
from birchdb.methods.shared.sums import merge_entries


def cluster(entries: Entries, request: Request) -> Clustering:
    survey, place = survey_of(entries, request)
    if survey is None:
        whole = kmeans.cluster(entries, Request(k=1))
        return replace(whole, finding=Finding("segments", 0.0))
    shift = middle_of(entries)
    answer = fresh = choose(survey, request)
    if earlier := request.earlier:
        kept = Kept.of(survey, earlier, place)
        answer = carried_on(
            survey, request, fresh, kept, earlier.structure, earlier.prototypes - shift
        )
    if answer.structure == "graph" and request.options.get("passes"):  # They need centres to move.
        answer = around_means(survey, answer.labels, 30)
    if answer.structure == "graph":
        clustering = by_entries(entries, survey, place, answer.labels)
    else:
        clustering = _by_centers(entries, survey, place, answer, shift)
    # Beside segments, it is that of the groups that stand apart, if any has a cluster.
    is_divided = answer.structure == "segments"
    has_extras = is_divided and answer.k > segment_count(survey.entries, request)
    finding = Finding(answer.structure, _clarity(survey, fresh if has_extras else answer))
    low, high = request.bounds
    scores = {answer.k: finding.clarity}
    if fresh.k_scores and fresh.k == answer.k:
        scores = {k: score for k, score in fresh.k_scores.items() if low <= k <= high}
    return replace(clustering, finding=finding, k_scores={} if request.k else scores)


def _by_centers(
    entries: Entries, survey: Survey, place: Ints, answer: Answer, shift: Floats
) -> Clustering:
    is_outlier = answer.is_outlier
    if is_outlier is None:
        is_outlier = find_outliers(survey.entries, answer.k)
    labels, is_outlier = answer.labels[place], is_outlier[place]
    is_outlier &= (np.bincount(labels, ~is_outlier) > 0)[labels]
    inliers, labels = entries[~is_outlier], labels[~is_outlier]
    if answer.centers is None:
        centers = merge_entries(inliers, labels, answer.k).mean
    else:
        centers = answer.centers + shift
    closest = nearest(inliers.mean, centers)[0]
    if np.bincount(closest, minlength=answer.k).all():
        labels = closest
    order = np.argsort(-np.bincount(labels, inliers.n), kind="stable")
    return build_clustering(
        entries, is_outlier, np.argsort(order)[labels], centers[order], np.arange(answer.k)
    )


def _clarity(survey: Survey, answer: Answer) -> float:
    """From 0 to 1, by the kind of evidence that is stronger. A third is what it takes to count."""
    if answer.structure == "segments" or answer.k == 1:
        return 0.0
    clarity = Groups.of(survey, answer.labels).clarity / (3 * CLEAR)
    if answer.structure == "round":
        typical = float(np.median(crowding(survey.blurred, answer.labels)))
        clarity = max(clarity, 1 - typical / (1.5 * VALLEY))
    return round(float(np.clip(clarity, 0, 1)), 2)
