import pytest

import birchdb


@pytest.fixture
def url(database_url):
    return database_url


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "lite.db")


@pytest.fixture
def lite(path):
    """One database is enough for what happens before any SQL."""
    with birchdb.connect(path) as database:
        yield database
        assert not any(database.tree(name).check() for name in database.trees())
