"""`graph`: communities in the entries' neighbour graph."""

from dataclasses import replace

import numpy as np

from birchdb.arrays import Ints
from birchdb.methods.graph import steady
from birchdb.methods.graph.choice import Groups, Ladder
from birchdb.methods.graph.survey import Survey
from birchdb.methods.interface import Clustering, Entries, Request
from birchdb.methods.shared.canonical import canonical
from birchdb.methods.shared.choose_k import require_distinct
from birchdb.methods.shared.outliers import few_rows
from birchdb.methods.shared.overlap import heaviest_first
from birchdb.methods.shared.shapes import clustering_by_entries

_USUAL_K = 5


def cluster(entries: Entries, request: Request) -> Clustering:
    survey, place = survey_of(entries, request)
    if survey is None:
        return clustering_by_entries(entries, place * 0, np.zeros(len(entries)))
    ladder = Ladder(survey)
    groups = in_range(ladder, ladder.best(), request)
    labels = groups.labels
    if request.earlier:
        labels = _carried_on(
            survey, steady.Kept.of(survey, request.earlier, place), groups, request
        )
    scores = {} if request.k else {int(labels.max()) + 1: Groups.of(survey, labels).clarity}
    return replace(by_entries(entries, survey, place, labels), k_scores=scores)


def survey_of(entries: Entries, request: Request) -> tuple[Survey | None, Ints]:
    """A survey of the distinct entries, if there are several, and each entry's place in it."""
    distinct, place = canonical(entries)
    low = request.bounds[0]
    require_distinct(distinct, low)
    if len(distinct) == 1:
        return None, place
    return Survey(distinct, few_rows(entries, max(low, _USUAL_K)), request.seed), place


def in_range(ladder: Ladder, groups: Groups, request: Request) -> Groups:
    k = int(np.clip(groups.k, *request.bounds))
    return groups if k == groups.k else Groups.of(ladder.survey, ladder.exactly(k))


def by_entries(entries: Entries, survey: Survey, place: Ints, labels: Ints) -> Clustering:
    labels = heaviest_first(labels, survey.shares)
    return clustering_by_entries(entries, labels[place], survey.spacing[place] / 2)


def _carried_on(survey: Survey, kept: steady.Kept, fresh: Groups, request: Request) -> Ints:
    sure = survey.are_beyond_doubt(fresh.labels, fresh.evidence)
    carried = Groups.of(survey, steady.with_births(survey, kept, fresh.labels, sure))
    if steady.is_clearly_better(survey, fresh, carried):
        return fresh.labels
    labels = steady.with_merges(survey, carried, fresh.labels, sure, np.zeros(carried.k, bool))
    return steady.first_allowed(
        request, survey, kept, steady.settled(survey, kept, labels), fresh.labels
    )
