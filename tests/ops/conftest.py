from tests.sdk.conftest import cell, handler, owner  # noqa: F401 - these tests use the fixtures
