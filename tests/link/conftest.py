from tests.sync.conftest import address  # noqa: F401
