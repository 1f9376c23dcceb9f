from birchdb.runs.clustering import draft_cut
from birchdb.runs.clustering import draft_run as draft_clusters
from birchdb.runs.hierarchy import read_linkage

__all__ = ["draft_clusters", "draft_cut", "read_linkage"]
