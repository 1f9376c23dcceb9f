"""Normal clusters with known labels, and scikit-learn's answer to compare with."""

import numpy as np
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

GRID = 20.0 * np.array([(column, row) for column in range(5) for row in range(2)])


def around(centers, count, random, spread=1):
    truth = np.arange(count) % len(centers)
    return centers[truth] + spread * random.normal(size=(count, centers.shape[1])), truth


def same_partition(a, b):
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


def reference_kmeans(rows, k, weights=None, **options):
    with threadpool_limits(1):  # Its threads spin for seconds on a busy machine.
        return KMeans(k, random_state=0, **options).fit(rows, sample_weight=weights)
