import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from tests.sql import execute_many, is_postgres, query


def towns(centres, names=("latitude", "longitude")):
    random = np.random.default_rng(0)
    town = random.integers(0, len(centres), 900)
    places = np.array(centres)[town] + random.normal(0, 0.02, (900, 2))
    places[:, 1] = (places[:, 1] + 180) % 360 - 180
    return pd.DataFrame(places, columns=list(names)), town


@pytest.mark.parametrize("names", [("latitude", "longitude"), ("pickupLat", "pickupLng")])
def test_three_towns_on_one_parallel(db, names):
    frame, town = towns([[48, 2], [48, 2.5], [48, 11]], names)
    run = db.run("t", frame, k=3)
    assert adjusted_rand_score(town, db.tree("t").predict(frame)) == 1
    metres = 111_195 * 0.02 * np.hypot(1, np.cos(np.radians(48)))
    assert [cluster["radius"] for cluster in run.clusters] == pytest.approx([metres] * 3, rel=0.1)
    assert sorted(run.centers[:, 1]) == pytest.approx([2, 2.5, 11], abs=0.01)


def test_a_town_on_the_date_line_is_one(db, database_url):
    frame, town = towns([[-17, 180], [-17, 175], [-17, -175]], "ab")
    db.run("t", frame.assign(other=range(900)), geo="a,b", k=3)
    assert adjusted_rand_score(town, db.tree("t").predict(frame)) == 1
    found = query(database_url, "SELECT abs(b_mean), b_std FROM t_clusters ORDER BY 1 DESC")[0]
    assert found == pytest.approx((180, 0.02), abs=0.005)


def test_columns_named_like_a_place_that_are_not_degrees_stay_numbers(db):
    frame = towns([[48, 2], [10, 50]], ("lat", "long"))[0] * 1000
    assert db.run("t", frame, k=2).ingested.scale == "standard"


def test_fiji_stays_in_one_cluster(db, shared_data):
    path = shared_data / "tables" / "earthquakes.csv.gz"
    db.run("t", path, geo="Latitude,Longitude", k=8)
    quakes = pd.read_csv(path)
    fiji = quakes[quakes.Latitude.between(-22, -14) & (quakes.Longitude.abs() > 176)]
    assert (fiji.Longitude > 0).any() and (fiji.Longitude < 0).any()
    assert len(set(db.tree("t").predict(fiji))) == 1


def directions(width, count=600):
    random = np.random.default_rng(0)
    topic = random.integers(0, 12, count)
    vectors = random.normal(size=(12, width))[topic] + random.normal(0, 0.3, (count, width))
    return (vectors * random.lognormal(0, 1, (count, 1))).astype("f4"), topic


@pytest.mark.parametrize(("width", "form"), [(16, "json"), (96, "json"), (96, "blob")])
def test_vectors_in_a_table_are_compared_by_direction(db, database_url, width, form):
    vectors, topic = directions(width)
    kind = "text" if form == "json" else "bytea" if is_postgres(database_url) else "blob"
    query(database_url, f"CREATE TABLE docs (id integer PRIMARY KEY, emb {kind}, tag text)")
    cells = (json.dumps(row.tolist()) if form == "json" else row.tobytes() for row in vectors)
    rows = [(i, cell, f"t{topic[i]}") for i, cell in enumerate(cells)]
    execute_many(database_url, "INSERT INTO docs VALUES (?, ?, ?)", rows)
    db.run("t", table="docs", vector="emb", profile="tag", k=12)
    labels = query(database_url, "SELECT cluster_id FROM t_labels ORDER BY id")
    assert adjusted_rand_score(topic, np.ravel(labels)) == 1
    assert query(database_url, "SELECT count(DISTINCT tag_mode) FROM t_clusters") == [(12,)]
    query(database_url, "DELETE FROM docs WHERE id < 50")
    assert db.run("t").n == 550


@pytest.mark.parametrize("columns", [None, "emb,words"])
def test_a_count_does_not_swamp_a_vector(db, columns):
    vectors, topic = directions(384)
    words = np.random.default_rng(1).integers(5, 500, len(topic))
    frame = pd.DataFrame({"emb": list(vectors), "words": words})
    run = db.run("t", frame, columns=columns, k=12)
    assert ("words" in run.ingested.skipped_columns) == (columns is None)
    assert adjusted_rand_score(topic, db.tree("t").predict(frame)) == 1


def test_an_array_by_cosine_keeps_its_means(db):
    vectors, topic = directions(16)
    tree = db.create_tree("t", metric="cosine")
    tree.insert(vectors)
    run, labels = tree.cluster(12), tree.predict(vectors)
    assert adjusted_rand_score(topic, labels) == 1
    means = [vectors[labels == each].mean(axis=0, dtype="f8") for each in run.cluster_ids]
    np.testing.assert_allclose(run.centers, means)
