import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from birchdb.runs.ids import match_ids


def match(old_ids, shared, added=0, next_id=20):
    shared = np.array(shared, float)
    sizes = (shared.sum(axis=0) + added, shared.sum(axis=1))
    ids, links = match_ids(np.array(old_ids, np.int64), shared, *sizes, next_id)
    return ids.tolist(), set(links)


def test_a_first_run_numbers_its_clusters_by_size():
    assert match([], np.empty((0, 2)), added=[5, 9], next_id=0) == (
        [1, 0],
        {(None, 0, 9, "born"), (None, 1, 5, "born")},
    )


def test_ids_follow_the_weight_and_a_shifted_border_is_no_event():
    assert match([4, 7], [[2, 98], [50, 1]]) == (
        [7, 4],
        {(4, 4, 98, "continued"), (7, 7, 50, "continued")},
    )


def test_the_larger_part_of_a_split_keeps_the_id():
    assert match([3], [[30, 70]]) == ([20, 3], {(3, 3, 70, "continued"), (3, 20, 30, "split")})


def test_a_merge_keeps_the_larger_id():
    assert match([3, 5], [[30], [70]]) == ([5], {(5, 5, 70, "continued"), (3, 5, 30, "merged")})


def test_a_new_group_never_takes_over_a_retired_id():
    shared, new_sizes, old_sizes = (
        np.array([[100, 0], [0, 1]]),
        np.array([100, 80]),
        np.array([100, 90]),
    )
    ids, links = match_ids(np.array([0, 1]), shared, new_sizes, old_sizes, 6)
    assert ids.tolist() == [0, 6]
    assert links[1:] == [(None, 6, 80, "born"), (1, None, 90, "retired")]


@pytest.mark.parametrize("seed", range(20))
def test_the_most_weight_keeps_its_id_and_every_change_is_explained(seed):
    random = np.random.default_rng(seed)
    shared = random.uniform(6, 9, random.integers(1, 7, 2))
    shared *= random.random(shared.shape) < 0.6
    old_ids = list(range(len(shared)))
    ids, links = match(old_ids, shared)

    def having(*events):
        return [link for link in links if link.event in events]

    kept = sum(link.n for link in having("continued"))
    assert kept == pytest.approx(shared[linear_sum_assignment(shared, maximize=True)].sum())
    assert len(set(ids)) == len(ids)
    assert {link.to_cluster for link in having("born", "split")} == {i for i in ids if i >= 20}
    assert {link.from_cluster for link in having("merged", "retired")} == set(old_ids) - set(ids)
