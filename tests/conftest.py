import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def limit_blas_threads():
    """Test processes already use every core, so idle BLAS threads would only spin."""
    with threadpool_limits(1, "blas"):
        yield
