import pytest

from tests.tree.stored import open_store


@pytest.fixture
def store(database_url):
    store = open_store(database_url)
    yield store
    store.close()


@pytest.fixture
def sqlite_store(tmp_path):
    store = open_store(str(tmp_path / "only.db"))
    yield store
    store.close()
