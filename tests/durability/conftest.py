import shutil
import tempfile
from pathlib import Path

import pytest

import birchdb
from tests.durability.scenarios import SMALL, TREE, blobs
from tests.durability.sites import open_site


@pytest.fixture(scope="package", autouse=True)
def warm_parent():
    """Or else each child would load, or even compile, the kernels for itself."""
    with birchdb.connect(":memory:") as db:
        db.run(TREE, blobs(300, 1), k=3, **SMALL)


@pytest.fixture(params=["sqlite", "postgres"])
def site(request, tmp_path):
    server_url = request.param == "postgres" and request.getfixturevalue("postgres_server_url")
    with open_site(tmp_path, server_url or None) as opened:
        yield opened


@pytest.fixture
def public_folder():
    """Unlike tmp_path, one that another user can reach."""
    folder = Path(tempfile.mkdtemp(prefix="birchdb-test-"))
    folder.chmod(0o777)
    yield folder
    folder.chmod(0o700)
    shutil.rmtree(folder)
