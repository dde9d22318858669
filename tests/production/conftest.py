import pytest

from support import TestEnvironment


@pytest.fixture
def environment(tmp_path):
    environment = TestEnvironment(tmp_path)
    yield environment
    environment.close()
