import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import birchdb
from tests.sql import query, scalar


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    quiet = {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}, "silence_logs": 60}
    with LocalCluster(n_workers=2, processes=True, **options, **quiet) as cluster:
        yield cluster


def blobs(count, seed=0):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(count, 2)) + 20 * rng.integers(0, 2, (count, 2))
    return pd.DataFrame(points, columns=["a", "b"])


def write_parts(folder, frame, parts, first=0):
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(np.array_split(np.arange(len(frame)), parts), first):
        frame.iloc[rows].to_parquet(folder / f"part.{number:03}.parquet", index=False)
    return folder


def assert_holds(tree, points):
    total = tree.entries().total()
    assert total.n[0] == len(points)
    np.testing.assert_allclose(total.mean[0], np.mean(points, axis=0), rtol=1e-9)
    np.testing.assert_allclose(total.variance[0], np.var(points, axis=0), rtol=1e-9)


def test_an_array_counts_once_and_a_grown_one_adds_its_tail(db):
    points = blobs(2500).to_numpy()
    tree = db.create_tree("t", max_entries=100)
    assert tree.ingest(da.from_array(points[:1700], (500, 1))).added == 1700
    assert tree.ingest(da.from_array(points[:1700], (500, 1))).added == 0
    assert tree.ingest(da.from_array(points, (500, 2))).added == 800
    assert_holds(tree, points)
    tree.cluster(4)
    assert np.array_equal(tree.predict(da.from_array(points, (700, 2))), tree.predict(points))


def test_equal_partitions_of_one_collection_all_count(db, database_url):
    part = blobs(100).to_numpy()
    tree = db.create_tree("t")
    assert tree.run(da.from_array(np.tile(part, (3, 1)), (100, 2)), k=4).ingested.added == 300
    assert tree.run(da.from_array(np.tile(part, (4, 1)), (100, 2))).ingested.added == 100
    assert scalar(database_url, "SELECT count(*) FROM t_labels") == tree.n == 400


def test_a_frame_skips_missing_rows_and_empty_partitions(db, database_url):
    frame = blobs(1000).assign(name="x")
    frame.loc[600:609, "a"] = np.nan
    lazy = dd.from_pandas(frame, npartitions=4)
    run = db.run("t", lazy.map_partitions(lambda part: part.loc[300:]), k=4, passes=2)
    assert (run.ingested.added, run.ingested.skipped, run.columns) == (690, 10, ["a", "b"])
    assert query(database_url, "SELECT count(*), count(cluster_id) FROM t_labels") == [(700, 690)]
    assert query(database_url, "SELECT count(*) FROM t_clusters WHERE n <> n_labelled") == [(0,)]


def test_partitioned_parquet_through_the_command_line(cli, cluster, database_url, tmp_path):
    frame = blobs(4000)
    folder = write_parts(tmp_path / "parts", frame[:3000], 6, first=10)
    result = cli(
        "run", database_url, "t", folder, "-k", 4, "--scheduler", cluster.scheduler_address
    )
    assert "3,000 added" in result.out
    assert "unchanged" in cli("run", database_url, "t").out
    write_parts(folder, frame[3000:], 2)  # These sort before the others.
    assert "1,000 added" in cli("run", database_url, "t").out
    assert query(database_url, "SELECT count(*), count(DISTINCT source) FROM t_labels") == [
        (4000, 8)
    ]
    assert len(cli("predict", database_url, "t").out.splitlines()) == 4001
    assert "nothing new" in cli("ingest", database_url, "t", folder / "part.000.parquet").out
    blobs(500, seed=9).to_parquet(folder / "part.011.parquet")
    refusal = cli("run", database_url, "t", folder, "--scheduler", "local")
    assert (refusal.code, "was rewritten" in refusal.err) == (1, True)
    with birchdb.connect(database_url) as db:
        assert_holds(db.tree("t"), frame.to_numpy())


def test_a_folder_read_whole_is_not_counted_again_by_partitions(db, tmp_path):
    folder = write_parts(tmp_path / "parts", blobs(300), 3)
    db.ingest("t", folder)
    assert db.ingest("t", folder, scheduler="local").added == 0
    with pytest.raises(birchdb.InvalidValueError, match="without a key"):
        db.ingest("keyed", folder, scheduler="local", key="a")
    assert (db.trees(), db.tree("t").n) == (["t"], 300)


def test_the_result_does_not_depend_on_the_workers(db, cluster, tmp_path):
    folder = write_parts(tmp_path / "parts", blobs(5000), 9)
    db.ingest("here", folder, scheduler="local", max_entries=200)
    db.ingest("there", folder, scheduler=cluster.scheduler_address, max_entries=200)
    assert db.tree("here").entries().mean.tobytes() == db.tree("there").entries().mean.tobytes()


def test_birch1_clusters_as_well_as_in_one_process(db, cluster, shared_data):
    points = pd.read_csv(shared_data / "benchmarks/birch1.csv.gz")[["x0", "x1"]].to_numpy(float)
    with Client(cluster):
        db.ingest("spread", da.from_array(points, (12_500, 2)))
    db.create_tree("single").insert(points)
    errors = []
    for tree in map(db.tree, ("spread", "single")):
        run = tree.cluster(100)
        centres = run.centers[np.searchsorted(run.cluster_ids, tree.predict(points))]
        errors.append(((points - centres) ** 2).sum())
    assert errors[0] <= 1.01 * errors[1]


def test_a_killed_worker_loses_and_repeats_nothing(db, cluster, tmp_path):
    points, flag, driver = blobs(4000).to_numpy(), str(tmp_path / "killed"), os.getpid()

    def die_once(block, block_id=None):
        if block_id[0] == 5 and os.getpid() != driver and not os.path.exists(flag):
            open(flag, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    lazy = da.from_array(points, (500, 2)).map_blocks(die_once, dtype=float)
    with Client(cluster):
        db.ingest("t", lazy)
        assert db.ingest("t", lazy).added == 0
    assert os.path.exists(flag)
    assert_holds(db.tree("t"), points)


def test_a_killed_driver_carries_on(db, cli, cluster, database_url, tmp_path):
    frame = blobs(20_000)
    folder = write_parts(tmp_path / "parts", frame, 40)
    arguments = [
        "run",
        database_url,
        "t",
        str(folder),
        "-k",
        "4",
        "--scheduler",
        cluster.scheduler_address,
    ]
    tree = db.create_tree("t")
    with subprocess.Popen(
        [sys.executable, "-m", "birchdb", *arguments], cwd=Path(birchdb.__file__).parents[1]
    ) as driver:
        while not tree.n and driver.poll() is None:
            time.sleep(0.005)
        driver.kill()
    assert 0 < tree.n < len(frame)
    assert cli(*arguments).code == 0
    assert_holds(tree, frame.to_numpy())
    assert scalar(database_url, "SELECT count(*) FROM t_labels") == len(frame)


def test_a_failing_partition_is_explained_and_resumed(db):
    points = blobs(900).to_numpy()
    broken = points.copy()
    broken[700, 1] = np.inf
    with dask.config.set(scheduler="sync"), pytest.raises(ValueError, match="partition 2, row 101"):
        db.ingest("t", da.from_array(broken, (300, 2)))
    assert db.ingest("t", da.from_array(points, (300, 2))).added == 300
    assert_holds(db.tree("t"), points)


@pytest.mark.parametrize("rows_each", [250, 1000])
def test_counted_rows_in_other_partitions_add_nothing(db, rows_each):
    points = blobs(2000).to_numpy()
    db.ingest("t", da.from_array(points, (500, 2)))
    assert db.ingest("t", da.from_array(points, (rows_each, 2))).added == 0
    assert db.tree("t").n == 2000


def test_counted_partitions_read_as_one_source_add_nothing(db, tmp_path):
    folder = write_parts(tmp_path / "parts", blobs(360), 3)
    db.ingest("t", folder, scheduler="local")
    assert db.ingest("t", folder.rename(tmp_path / "moved")).added == 0
    assert db.ingest("t", tmp_path / "moved", scheduler="local").added == 0
