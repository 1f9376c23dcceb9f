from tests.verbs.conftest import calendar  # noqa: F401
