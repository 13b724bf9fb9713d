"""Off-policy and routing jobs through the service, and their checkpoints through the command line."""

import io

import numpy as np
import pytest
from PIL import Image

from paceline.client import ApiError
from tests.harness.results import train
from tests.harness.services import paceline
from tests.trainers.families.test_off_policy import agent, transitions
from tests.trainers.families.test_routing import BAKERY, routing


def test_sac_plays_an_environment_of_gymnasium_on_two_ranks(client):
    spec = agent("Pendulum-v1", collectors=3, steps_per_epoch=120, critic_steps=1, policy_steps=1, warmup_steps=30)
    job = train(client, spec | {"epochs": 1, "resources": {"devices": 2}})
    assert (job["ranks"], job["progress"]["step"]) == (2, 40)
    assert -16.3 * 200 < job["metrics"]["val/return"] < 0  # the range of Pendulum's rewards, over an episode


@pytest.mark.slow
def test_routes_are_drawn_and_written(service, tmp_path):
    client, options = service.client, {"environment": service.environment, "cwd": tmp_path}
    job = train(client, routing(method="pomo") | {"data": {"validation": str(BAKERY)}})
    picture = service.http.get(f"/v1/jobs/{job['id']}/artifacts/val-routes.png")
    assert Image.open(io.BytesIO(picture.content)).format == "PNG"

    client.download(job["id"], tmp_path / "model")
    paceline("predict", "model", str(BAKERY), "--search", "greedy", "--out", "bakery.sol", **options)
    *routes, cost = (tmp_path / "bakery.sol").read_text().splitlines()
    assert sorted(int(stop) for route in routes for stop in route.split()[2:]) == list(range(1, 25))
    assert cost == f"Cost {job['metrics']['val/cost']:.0f}"


def test_transitions_of_the_wrong_shape_are_refused_at_submit(service, tmp_path):
    np.savez(tmp_path / "logs.npz", **transitions(rewards=np.zeros(3)))
    with pytest.raises(ApiError, match=r"data\.train.*rewards has the shape \(3,\)") as caught:
        service.client.submit(agent("CartPole-v1", str(tmp_path / "logs.npz")))
    assert caught.value.status == 422
