"""A job's end reaches a webhook through a restart."""

from tests.e2e.specs import WINE
from tests.harness.processes import until
from tests.harness.results import train
from tests.harness.webhook import Webhook


def test_a_result_arrives_though_the_receiver_was_down_and_the_api_was_killed_meanwhile(cluster):
    client, hook, (api, *_) = cluster.client, Webhook(), cluster.apis
    client.set_channel("hook", hook.url)
    job = train(client, WINE | {"name": "<i>night</i> run", "notify": "hook"})
    until(lambda: client.channels()[0]["error"])
    api.kill()
    with hook.up():
        api.start().await_(api.healthy)
        until(lambda: client.events(job["id"])[-1]["kind"] == "notified")
    (message,) = hook.received
    assert (message["title"], message["type"]) == ("<i>night</i> run: succeeded", "success")
    assert f"val/loss {job['best_metrics']['val/loss']:.4g}" in message["message"]
    assert message["message"].endswith(f"{api.url}/#/jobs/{job['id']}")
