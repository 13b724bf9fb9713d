"""The hub's rate limit is waited out within one attempt."""

import pytest

from tests.e2e.specs import story
from tests.harness.hub import MockHub
from tests.harness.services import Embedded

pytestmark = pytest.mark.slow


@pytest.mark.thorough
def test_a_job_waits_for_the_reset_of_the_hubs_rate_limit(tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"text": "Hello."}\n')
    spec = {"trainer": {"kind": "language_model", "network": {"pretrained": "acme/llama"}}, "data": {"train": rows}}
    with MockHub() as hub, Embedded(tmp_path, HF_ENDPOINT=hub.url, HF_HOME=tmp_path / "hf") as service:
        hub.publish("acme/llama", {"config.json": b"{}", "pytorch_model.bin": b"pickle"})
        hub.limited_seconds = 4
        job = service.client.wait(service.client.submit(spec)["id"], 90)
        assert (job["attempt"], "only pickled weights" in job["error"]["message"]) == (1, True)
        assert "Waiting 4 s for its limit" in story(service.client, job["id"])
        assert hub.requests == ["/api/models/acme/llama"] * 2
