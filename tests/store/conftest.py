import uuid

import pytest
from sqlalchemy import make_url

from tests.sql import query, scalar


@pytest.fixture
def new_role(postgres_url):
    """Makes a role that may use the test's schema, and returns its name and URL."""
    schema, made = scalar(postgres_url, "SELECT current_schema()"), []

    def make(**settings):
        made.append(name := f"role_{uuid.uuid4().hex}")
        query(
            postgres_url,
            f"CREATE ROLE {name} LOGIN PASSWORD 'secret'",
            f"GRANT ALL ON SCHEMA {schema} TO {name}",
            *(f"ALTER ROLE {name} SET {each} = {value}" for each, value in settings.items()),
        )
        url = make_url(postgres_url).set(username=name, password="secret")
        return name, url.render_as_string(hide_password=False)

    yield make
    for name in made:
        query(postgres_url, f"DROP OWNED BY {name} CASCADE", f"DROP ROLE {name}")
