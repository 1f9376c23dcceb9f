import numpy as np

CENTRES = np.array([(20.0 * x, 20.0 * y) for x in range(5) for y in range(2)])


def blobs(count=2000, seed=0):
    """Unit-variance points around a 5 x 2 grid, and each one's blob."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(0, len(CENTRES), count)
    return CENTRES[truth] + rng.normal(size=(count, 2)), truth


def save_csv(path, points, header="a,b"):
    np.savetxt(path, points, delimiter=",", header=header, comments="", fmt="%.17g")
    return path


def same_partition(first, second):
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
