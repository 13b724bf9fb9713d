import pytest


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """Here, of a database that has no schema yet."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/paceline.db"
    return request.getfixturevalue("compose").new_database()
