import csv
import gzip
from itertools import combinations

import numpy as np
import pytest

from birchdb.errors import InvalidValueError
from birchdb.methods.registry import MAX_ROCK_ROWS
from birchdb.methods.rock.assign import assign
from birchdb.methods.rock.items import Itemsets
from birchdb.methods.rock.method import rock


def itemsets(rows):
    sets = [sorted(set(row)) for row in rows]
    items = np.array([item for row in sets for item in row], np.int64)
    return Itemsets(np.cumsum([0, *map(len, sets)]), items)


def coded(rows):
    codes = {}
    return itemsets([codes.setdefault(item, len(codes)) for item in row] for row in rows)


def jaccard(rows, others):
    return np.array([[len(a & b) / max(len(a | b), 1) for b in others] for a in rows])


def random_baskets(random, count, items=14):
    return [set(random.choice(items, random.integers(2, 7)).tolist()) for _ in range(count)]


def groups_of(labels):
    return {frozenset(np.flatnonzero(labels == label)) for label in set(labels) - {-1}}


def rock_by_the_paper(rows, weights, k, theta):
    near = jaccard(rows, rows) >= theta
    links = (near * weights) @ near * np.outer(weights, weights)
    power = 1 + 2 * (1 - theta) / (1 + theta)
    groups = [[row] for row in range(len(rows)) if near[row].sum() > 1 or weights[row] > 1]

    def goodness(pair):
        a, b = (weights[group].sum() for group in pair)
        return links[np.ix_(*pair)].sum() / ((a + b) ** power - a**power - b**power)

    while len(groups) > k and goodness(pair := max(combinations(groups, 2), key=goodness)):
        groups = [group for group in groups if group not in pair] + [pair[0] + pair[1]]
    return set(map(frozenset, groups))


@pytest.mark.parametrize("seed", range(6))
def test_merges_are_the_papers(seed):
    random = np.random.default_rng(seed)
    rows = list(dict.fromkeys(map(frozenset, random_baskets(random, 30))))
    weights, theta = random.uniform(0.5, 2, len(rows)), [0.3, 0.4, 0.5][seed % 3]
    labels = rock(itemsets(rows), weights, 4, theta, min_size=0.1)
    assert groups_of(labels) == rock_by_the_paper(rows, weights, 4, theta)


def test_a_weight_acts_like_copies():
    random = np.random.default_rng(0)
    sample, counts = itemsets(random_baskets(random, 200)), random.integers(1, 4, 200)
    copies = np.repeat(np.arange(200), counts)
    weighted = rock(sample, counts, 5, 0.5)
    assert (rock(sample[copies], np.ones(len(copies)), 5, 0.5) == weighted[copies]).all()


@pytest.mark.parametrize("k", [4, None])
def test_planted_groups_are_found_under_any_weights(k):
    random = np.random.default_rng(0)
    truth = np.arange(800) % 4
    rows = [random.choice(12, 7, replace=False) + 9 * group for group in truth]
    labels = rock(itemsets(rows), random.uniform(0.5, 1, 800), k, 0.25)
    assert groups_of(labels) == groups_of(truth)


def test_lone_rows_get_no_cluster_and_unlinked_groups_stay_apart():
    sample = itemsets([[1, 2], [1, 2, 3], [1, 2], [7, 8], [7, 8], [20], []])
    assert rock(sample, np.ones(7), 1, 0.6).tolist() == [0, 0, 0, 1, 1, -1, -1]
    assert rock(sample, np.ones(7), 1, 1).tolist() == [0, -1, 0, 1, 1, -1, -1]


@pytest.mark.parametrize("items", [14, 2000])
def test_assignment_matches_brute_force(items):
    random = np.random.default_rng(1)
    sample, rows = random_baskets(random, 400, items), random_baskets(random, 600, items + 3)
    weights, labels = random.uniform(1, 2, 400), random.choice([-1, 3, 5, 8], 400)
    ids, theta = np.array([3, 5, 8]), 0.5 if items == 14 else 0.125
    got, distance, is_outlier = assign(itemsets(rows), itemsets(sample), weights, labels, theta)

    similarity, members = jaccard(rows, sample), labels[:, None] == ids
    closest = (similarity[:, :, None] * members).max(axis=1)
    expected = (weights @ members + 1) ** ((1 - theta) / (1 + theta))
    scores = ((similarity >= theta) * weights) @ members / expected
    lone = ~scores.any(axis=1)
    assert 0 < lone.sum() < len(rows)
    assert (is_outlier == lone).all()
    assert (got == ids[np.where(lone, closest.argmax(axis=1), scores.argmax(axis=1))]).all()
    assert np.allclose(distance, 1 - closest[np.arange(len(rows)), np.searchsorted(ids, got)])


def test_the_worked_vote():
    words = ["ABABCB", "AAABAB", "BBABAB", "BABACA", "ACBABB", "ACBABB", "ACABCA"]
    rows = coded(map(enumerate, words))
    sample, labels = rows[np.arange(6)], np.repeat([0, 1], 3)
    label, distance, _ = assign(rows[np.array([6])], sample, np.ones(6), labels, 0.5, "knn", 3)
    assert label == [0]
    assert distance == [1 - 4 / 8]  # Four of six attributes are equal.


@pytest.mark.parametrize(
    ("neighbors", "weights", "winner"), [(1, [1, 1, 1], 0), (3, [1, 1, 1], 1), (3, [2, 1, 1], 0)]
)
def test_the_most_similar_rows_vote_by_weight(neighbors, weights, winner):
    sample, row = itemsets([[1, 2, 3], [1, 2, 9], [1, 3, 8]]), itemsets([[1, 2, 3]])
    labels = np.array([0, 1, 1])
    assert assign(row, sample, np.array(weights), labels, 0.9, "knn", neighbors)[0] == [winner]


def test_bad_input_is_named():
    sample, ones, zeros = itemsets([[1], [1], [2]]), np.ones(3), np.zeros(3, int)
    large = itemsets([[1]] * (MAX_ROCK_ROWS + 1))
    for message, call in {
        "theta": lambda: rock(sample, ones, 2, 1.5),
        "2 distinct rows": lambda: rock(sample, ones, 3, 0.5),
        "0 distinct rows": lambda: rock(itemsets([]), ones[:0], None, 0.5),
        "weight": lambda: rock(sample, -ones, 2, 0.5),
        "up to 20,000": lambda: rock(large, np.ones(len(large)), 1, 0.5),
        "offsets": lambda: Itemsets(np.array([0, 5]), zeros),
        "'knn'": lambda: assign(sample, sample, ones, zeros, 0.5, "nearest"),
        "at least 1": lambda: assign(sample, sample, ones, zeros, 0.5, "knn", 0),
        "lower": lambda: assign(sample, sample, ones, zeros - 1, 0.5),
    }.items():
        with pytest.raises(InvalidValueError, match=message):
            call()


def test_mushroom_is_pure(shared_data):
    with gzip.open(shared_data / "categorical" / "mushroom.csv.gz", "rt") as file:
        table = list(csv.reader(file))[1:]
    sample, ones = coded(enumerate(row[:-1]) for row in table), np.ones(len(table))
    labels, _, is_outlier = assign(sample, sample, ones, rock(sample, ones, 20, 0.8), 0.8)
    edible = np.bincount(labels, [row[-1] == "e" for row in table])
    assert len(edible) == 21
    assert np.maximum(edible, np.bincount(labels) - edible).sum() / len(table) > 0.99
    assert is_outlier.mean() < 0.01


def test_groceries_cluster_as_baskets(shared_data):
    with open(shared_data / "categorical" / "groceries.csv") as file:
        sample = coded(csv.reader(file))
    ones = np.ones(len(sample))
    clustered = rock(sample, ones, 10, 0.5)
    labels, distance, is_outlier = assign(sample, sample, ones, clustered, 0.5)
    assert clustered.max() >= 9
    assert (is_outlier == (clustered < 0)).all()
    assert labels.min() == 0
    assert (distance[~is_outlier] <= 0.5).all()
