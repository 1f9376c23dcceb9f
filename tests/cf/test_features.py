import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

from birchdb.cf import algebra
from birchdb.cf.cells import cells_of_features, cells_of_points, features_of
from birchdb.cf.features import Features
from birchdb.compiled.jit import kernel
from birchdb.compiled.lanes import row_at


def cf(*points):
    return Features.of_points(np.array(points, float)).total()


def compiled_cf(*points):
    return features_of(algebra.total_of(cells_of_points(np.array(points, float), None)))


@pytest.mark.parametrize("make", [cf, compiled_cf])
def test_the_textbook_values(make):
    first = make((3, 4), (2, 6), (4, 5), (4, 7), (3, 8))
    np.testing.assert_allclose([*first.n, *first.ls[0], *first.ss[0]], [5, 16, 30, 54, 190])
    both = make((1, 2, 3), (3, 2, 1)).plus(make((1, 1, 2), (2, 2, 1), (2, 1, 2)))
    np.testing.assert_allclose([*both.n, *both.ls[0], *both.ss[0]], [5, 9, 8, 9, 19, 14, 19])
    square = make((1, 2), (2, 1), (1, 1), (2, 2))
    np.testing.assert_allclose([*square.n, *square.ls[0], square.ss.sum()], [4, 6, 6, 20])


def test_removal_undoes_merging_far_from_the_origin():
    points = np.random.default_rng(0).normal(1e6, 1, (30, 3))
    left = cf(*points).minus(cf(*points[20:]))
    np.testing.assert_allclose(left.mean[0], points[:20].mean(axis=0), rtol=1e-14)
    np.testing.assert_allclose(left.variance[0], points[:20].var(axis=0), rtol=1e-8)


@kernel(_nrt=False)
def squared_distance(cells, kind, metric):
    a, b = row_at(cells, 0), row_at(cells, 1)
    return algebra.distance(a, b, kind, row_at(metric, 0), metric.shape[1])


@pytest.mark.parametrize("width", [1, 7, 8, 19])
def test_distances_and_sizes_against_the_points_themselves(width):
    random = np.random.default_rng(width)
    a, b, scale = (
        random.normal(0, 1, (6, width)),
        random.normal(2, 3, (9, width)),
        random.random(width),
    )
    cells = cells_of_features(Features.concatenate([cf(*a), cf(*b)]))
    metric = np.array([scale**2, scale])
    sizes = cf(*a).radius(metric[0])[0], cf(*a).diameter(metric[0])[0]
    a, b = a * scale, b * scale
    union, step = np.vstack([a, b]), a.mean(axis=0) - b.mean(axis=0)

    def scatter(points):
        return points.var(axis=0).sum() * len(points)

    expected = [
        (step**2).sum(),
        np.abs(step).sum() ** 2,
        cdist(a, b, "sqeuclidean").mean(),
        pdist(union, "sqeuclidean").mean(),
        scatter(union) - scatter(a) - scatter(b),
    ]
    np.testing.assert_allclose(
        [squared_distance(cells, kind, metric) for kind in range(5)], expected
    )
    np.testing.assert_allclose(np.square(sizes), [scatter(a) / 6, pdist(a, "sqeuclidean").mean()])
