"""`auto` after an earlier run: the same clusters, unless the data has clearly changed."""

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.methods.auto.fresh import (
    CLEAR,
    VALLEY,
    Answer,
    around_means,
    has_valleys,
)
from birchdb.methods.auto.round import crowding
from birchdb.methods.auto.segments import segment_count
from birchdb.methods.graph import steady
from birchdb.methods.graph.choice import Groups
from birchdb.methods.graph.survey import Survey
from birchdb.methods.interface import Request, Structure
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.overlap import hosts
from birchdb.methods.shared.sums import merge_entries

_LOOSER = 1.5  # A test that clusters passed once is this much easier from then on.
_LOPSIDED = 3
_STILL_ROUND = 0.93


def carried_on(
    survey: Survey,
    request: Request,
    fresh: Answer,
    kept: steady.Kept,
    was: Structure | None,
    centers: Floats,
) -> Answer:
    """`centers` are the last run's prototypes. It found no structure if it was given its k."""
    if fresh.structure == "segments":
        groups, sure = Groups.of(survey, fresh.labels * 0), np.zeros(1, bool)
    else:
        groups = Groups.of(survey, fresh.labels)
        sure = _are_sure(survey, fresh, groups)
    if was is None:
        if (~steady.arrivals(survey, kept, groups.labels)).sum() > 1:
            return fresh
        was = "segments"
    labels = steady.with_births(survey, kept, groups.labels, sure & (was != "segments"))
    if was == "segments":
        answer = _segments_again(survey, request, fresh, groups, sure, kept, labels, centers)
    else:
        answer = _groups_again(survey, fresh, groups, sure, kept, labels, was)
    chosen = steady.first_allowed(request, survey, kept, answer.labels, fresh.labels)
    if chosen is answer.labels:
        return answer
    return fresh if chosen is fresh.labels else Answer(was, chosen)


def _are_sure(survey: Survey, fresh: Answer, groups: Groups) -> Flags:
    sure = survey.are_beyond_doubt(groups.labels, groups.evidence)
    if fresh.structure == "round":
        sure |= crowding(survey.blurred, fresh.labels) <= VALLEY
    return sure


def _groups_again(
    survey: Survey,
    fresh: Answer,
    groups: Groups,
    sure: Flags,
    kept: steady.Kept,
    labels: Ints,
    was: Structure,
) -> Answer:
    carried = Groups.of(survey, labels)
    if fresh.structure == "segments":
        stands = carried.clarity >= CLEAR / _LOOSER**2 or (
            was == "round" and carried.k > 1 and has_valleys(survey, Answer(was, labels), _LOOSER)
        )
        if not stands:
            return fresh
    elif steady.is_clearly_better(survey, groups, carried):
        return fresh
    apart = np.zeros(carried.k, bool)
    if was == "round":
        apart = crowding(survey.blurred, labels) <= _LOOSER * VALLEY
    labels = steady.with_merges(survey, carried, groups.labels, sure, apart)
    if was == "round":
        answer = around_means(survey, labels, 0)
        if (
            answer.k == labels.max() + 1
            and hosts(answer.labels, labels, survey.shares)[1].sum() >= _STILL_ROUND
        ):
            return answer
        if fresh.structure == "round" and fresh.k > labels.max():
            return fresh
    return Answer("graph", steady.settled(survey, kept, labels))


def _segments_again(
    survey: Survey,
    request: Request,
    fresh: Answer,
    groups: Groups,
    sure: Flags,
    kept: steady.Kept,
    labels: Ints,
    centers: Floats,
) -> Answer:
    """Segments stay beside groups that arrive, and give way to groups found among them."""
    entries, wanted = survey.entries, segment_count(survey.entries, request)
    home = hosts(kept.labels, groups.labels, survey.shares)[0]
    hosted = np.bincount(home, minlength=groups.k)
    is_bulk = hosted.max() >= wanted and (hosted > 1).sum() == 1
    if not is_bulk and (fresh.structure == "segments" or sure.mean() >= 0.5):
        return fresh
    if is_bulk:
        labels = steady.with_births(survey, kept, groups.labels, sure)
    owner = nearest(entries.mean, centers)[0]
    held = hosts(labels, owner, survey.shares)[0]
    is_old = hosts(owner, labels, kept.held + 1e-9 * entries.n)[0][held] == np.arange(len(held))
    centers = np.where(
        is_old[:, None], centers[held], merge_entries(entries, labels, len(held)).mean
    )
    moved = nearest(entries.mean, centers)[0]
    if survey.shares @ (moved == labels) < _STILL_ROUND:  # The scale has changed.
        centers = merge_entries(entries, labels, len(held)).mean
        moved = nearest(entries.mean, centers)[0]
    shares = np.bincount(moved, survey.shares, len(centers))
    if not shares.all():
        return fresh
    if (
        fresh.structure == "segments"
        and np.sort(shares)[-wanted] * _LOPSIDED < np.bincount(fresh.labels, survey.shares).min()
    ):
        return fresh
    return Answer("segments", moved, centers=centers)
