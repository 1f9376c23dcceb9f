"""ROCK on a categorical tree's sample, whose clustered rows then vote on every other."""

from birchdb.errors import InvalidValueError
from birchdb.methods.interface import Clustering, Request, SampledRows
from birchdb.methods.models.vote import SampleVote, are_baskets, as_itemsets
from birchdb.methods.rock.method import rock


def cluster(sample: SampledRows, request: Request) -> Clustering:
    values, weights = sample
    rows, theta = values.tolist(), request.options["theta"]
    itemsets, least = as_itemsets(rows, {}), request.options.get("min_size")
    labels = rock(itemsets, weights, request.k, theta, by_degree=are_baskets(rows), min_size=least)
    is_outlier = labels < 0
    if is_outlier.all() and least:
        raise InvalidValueError(f"no group weighs min_size at theta={theta:g}; lower either")
    if is_outlier.all():
        raise InvalidValueError(f"no two rows are as similar as theta={theta:g}; lower it")
    kept = ~is_outlier
    vote = SampleVote(values[kept].tolist(), weights[kept], labels[kept], request.options)
    labels[is_outlier] = vote.label(values[is_outlier]).cluster_ids
    return Clustering(labels, is_outlier, vote)
