import os

import pytest
from hypothesis import HealthCheck, settings

import fastpart as fp
from tests.oracle.session import spark_session

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

_seeded = {
    "deadline": None,
    "derandomize": True,
    "database": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=40, **_seeded)
settings.register_profile("long", max_examples=1000, **_seeded)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption("--live", action="store_true", help="also compare with the real systems (needs Java 17)")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--live"):
        for item in items:
            if item.get_closest_marker("live"):
                item.add_marker(pytest.mark.skip(reason="needs --live"))


@pytest.fixture(scope="session")
def spark():
    """One Spark for all live tests. Whoever changes a setting puts it back."""
    with spark_session() as session:
        yield session


@pytest.fixture
def set_threads():
    yield fp.set_num_threads
    fp.set_num_threads(None)


@pytest.fixture(scope="session")
def s3_for_all():
    from tests.io.stores import s3_server

    with s3_server() as store:
        yield store


@pytest.fixture
def s3(s3_for_all):
    yield s3_for_all
    s3_for_all.gate = None
