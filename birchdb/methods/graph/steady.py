"""Carrying the last run's clusters on, so that only a clear change in the data changes them."""

from typing import NamedTuple

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.methods.graph.choice import Groups
from birchdb.methods.graph.survey import Survey
from birchdb.methods.interface import Earlier, Request
from birchdb.methods.shared.overlap import hosts, without_gaps

_UNFOUNDED = -0.1  # Evidence.
_BETTER = 0.25  # Of the new answer's worth.
_LEAST_GAIN = 0.05


class Kept(NamedTuple):
    """The last run's clusters on today's entries, without those that have too little left."""

    labels: Ints
    held: Floats  # Each entry's weight that was there at that run.

    @classmethod
    def of(cls, survey: Survey, earlier: Earlier, place: Ints) -> "Kept":
        labels = np.empty(len(survey.entries), np.int64)
        labels[place] = earlier.labels
        labels[np.bincount(labels, survey.entries.n)[labels] <= survey.least] = -1
        held = np.bincount(place, earlier.held).clip(max=survey.entries.n)
        return cls(survey.filled(labels), held)


def unmatched(survey: Survey, kept: Kept, fresh: Ints) -> Flags:
    """The fresh clusters in which no kept one is at home."""
    homes = hosts(kept.labels, fresh, kept.held + 1e-9 * survey.entries.n)[0]
    return ~np.isin(np.arange(fresh.max() + 1), homes)


def arrivals(survey: Survey, kept: Kept, fresh: Ints) -> Flags:
    """The fresh clusters that have far fewer old rows than the data as a whole."""
    weights = survey.entries.n
    return (
        np.bincount(fresh, kept.held) / np.bincount(fresh, weights)
        < kept.held.sum() / weights.sum() / 2
    )


def with_births(survey: Survey, kept: Kept, fresh: Ints, sure: Flags) -> Ints:
    """A fresh cluster that matches no kept one is born if it is `sure`, or made of new rows."""
    born = unmatched(survey, kept, fresh) & (sure | arrivals(survey, kept, fresh))
    labels = np.where(born[fresh], kept.labels.max() + 1 + fresh, kept.labels)
    return survey.filled(
        np.where(np.bincount(labels, survey.entries.n)[labels] > survey.least, labels, -1)
    )


def with_merges(survey: Survey, carried: Groups, fresh: Ints, sure: Flags, apart: Flags) -> Ints:
    """Within a `sure` fresh cluster, those with no evidence of their own join the largest."""
    home = hosts(carried.labels, fresh, survey.shares)[0]
    chief = hosts(fresh, carried.labels, survey.shares)[0][home]
    joins = (carried.evidence < _UNFOUNDED) & ~apart & sure[home] & (home[chief] == home)
    return without_gaps(np.where(joins, chief, np.arange(carried.k))[carried.labels])


def is_clearly_better(survey: Survey, fresh: Groups, carried: Groups) -> bool:
    worth = Groups.of(survey, fresh.labels).worth  # Measured as the carried ones are.
    return worth - carried.worth > _BETTER * worth + _LEAST_GAIN


def settled(survey: Survey, kept: Kept, labels: Ints) -> Ints:
    """New entries go where their edges lead. The others stay."""
    tidy = survey.tidied(labels)
    moved = hosts(tidy, labels, survey.shares)[0][tidy]
    return without_gaps(np.where(kept.held > 0, labels, moved))


def first_allowed(request: Request, survey: Survey, kept: Kept, carried: Ints, fresh: Ints) -> Ints:
    """Where a change would leave the range of k, only new rows are reason to start again."""
    low, high = request.bounds
    choices = [carried] if arrivals(survey, kept, fresh).any() else [carried, kept.labels]
    return next((labels for labels in choices if low <= labels.max() + 1 <= high), fresh)
