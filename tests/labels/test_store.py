import numpy as np

from tests.api.data import blobs, save_csv
from tests.sql import query, scalar


def test_a_sources_rows_lose_their_labels_by_number(db, database_url, tmp_path):
    files = [save_csv(tmp_path / f"{seed}.csv", blobs(50, seed)[0]) for seed in (0, 1)]
    for file in files:
        db.run("t", file, k=3)
    with db.tree("t")._tree.writing() as writer:
        writer.labels.delete_rows(str(files[0]), np.arange(1, 21))
    left = "SELECT min(row_number), count(*) FROM t_labels GROUP BY source ORDER BY source"
    assert query(database_url, left) == [(21, 30), (1, 50)]
    assert scalar(database_url, "SELECT sum(n_labelled) FROM t_clusters") == 80
