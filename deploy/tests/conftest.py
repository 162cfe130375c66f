import pytest
from lab import Lab, given


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path, given("TEST_PROGRAM"))
    yield lab
    lab.close()
