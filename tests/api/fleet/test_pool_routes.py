from paceline.client import Client
from paceline.plane.pools import PoolReport
from tests.harness.services import http_client

POOL = {"id": "p", "name": "lab", "backend": "slurm", "max_workers": 2, "devices": 4, "labels": {"GPU": "A100"}}


def test_a_pool_reports_with_a_workers_token_and_is_listed_with_its_pilots(http):
    client = Client(str(http.base_url), "the-token")
    report = {"pool": POOL, "pilots": [{"id": "7", "state": "pending", "detail": "Resources"}], "fault": "no torch"}
    assert http.post("/v1/pools/reports", json=report).status_code == 401
    with http_client(http.base_url, client.create_worker_token("key")["token"]) as pool:
        assert pool.post("/v1/pools/reports", json=report).json() == {"start": 0, "stop": [], "joined": []}
        assert pool.post("/v1/pools/reports", json=report | {"pool": POOL | {"devices": 0}}).status_code == 422
        binary = PoolReport(**report | {"fault": "a \0 in its log" * 1000})
        assert pool.post("/v1/pools/reports", json=binary.model_dump()).status_code == 200
    (listed,) = client.pools()
    expected = {
        "name": "lab",
        "token": "key",
        "state": "failing",
        "labels": {"gpu": "A100"},
        "workers": 0,
        "pending": 1,
    }
    assert expected.items() <= listed.items()
    assert [(each["id"], each["state"], each["detail"]) for each in listed["pilots"]] == [("7", "pending", "Resources")]
