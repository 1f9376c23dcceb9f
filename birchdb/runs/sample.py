from birchdb.runs.clustering import draft_run as draft_categories

__all__ = ["draft_categories"]
