import shutil
import tempfile
from pathlib import Path

import pytest

from tests.durability.sites import open_site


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
