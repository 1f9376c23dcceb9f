import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import birchdb
from tests.runs.test_scale import three_groups


def spoiled(value, share):
    rows, groups = three_groups(3000)
    rows = (rows / [1, 1000]).round(4)
    return rows.mask(np.random.default_rng(1).random(rows.shape) < share, value), groups


def test_nines_are_refused_and_the_advice_gives_the_groups(db, cli, database_url, tmp_path):
    rows, groups = spoiled(-999, 0.05)
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    with pytest.raises(birchdb.SourceError, match=r"'x'.* -999.*--na=-999"):
        db.run("t", path, k=3)
    assert cli("run", database_url, "t", path, "-k", 3, "--na=-999").code == 0
    whole = (rows != -999).all(axis=1)
    assert db.tree("t").n == whole.sum()
    assert adjusted_rand_score(groups[whole], db.tree("t").predict(rows[whole])) > 0.99
    assert cli("run", database_url, "real", path, "-k", 3, "--na", "").err == ""
    assert db.tree("real").n == 3000


@pytest.mark.parametrize(("value", "share"), [(9999, 0.003), (65_535, 0.05)])
def test_a_rare_or_unusual_code_brings_a_warning(db, caplog, value, share):
    assert db.ingest("t", spoiled(value, share)[0]).added == 3000
    assert f"--na={value}" in caplog.text


def test_zeros_levels_and_prices_are_no_codes(db, caplog):
    rows = spoiled(0, 0.3)[0].where(lambda rows: rows == 0, lambda rows: rows + 1000)
    db.ingest("t", rows.assign(price=np.resize([9, 29, 999], 3000)))
    assert caplog.text == ""
