"""Normal clusters with known labels."""

import numpy as np

GRID = 20.0 * np.array([(column, row) for column in range(5) for row in range(2)])


def around(centers, count, random, spread=1):
    truth = np.arange(count) % len(centers)
    return centers[truth] + spread * random.normal(size=(count, centers.shape[1])), truth


def same_partition(a, b):
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))
