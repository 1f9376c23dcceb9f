from pathlib import Path

import birchdb


def test_only_the_database_layer_asks_which_database_it_is():
    package = Path(birchdb.__file__).parent
    asking = {path.parent for path in package.rglob("*.py") if b"is_postgres" in path.read_bytes()}
    assert asking == {package / "store" / "db"}
