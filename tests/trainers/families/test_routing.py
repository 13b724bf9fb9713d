import copy
import math
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.errors import PacelineError
from paceline.formats.instances import Instance
from paceline.spec.families.routing import AttentionSpec, RoutingSpec
from paceline_trainers import export, load
from paceline_trainers.engine import Batch, Rows, TrainingError
from paceline_trainers.families.routing.dynamic_attention import DynamicAttention, p_value
from paceline_trainers.families.routing.instances import draw_instances
from paceline_trainers.families.routing.networks import AttentionPolicy
from paceline_trainers.families.routing.rollouts import roll_out
from tests.core.test_vrplib import CLEAN
from tests.harness.compose import ROOT
from tests.harness.results import largest_difference
from tests.trainers.jobs import train, written, zipped

SMALL = {"width": 16, "layers": 1, "heads": 2, "feed_forward": 16}
BAKERY = ROOT / "examples" / "routing" / "bakery.vrp"


def routing(epochs=1, **options):
    trainer = {"kind": "routing", "customers": 6, "network": SMALL, "instances_per_epoch": 64}
    return {"trainer": trainer | options, "batch_size": 32, "epochs": epochs}


@pytest.fixture(scope="module", params=["dynamic_attention", "pomo"])
def model(request, tmp_path_factory):
    return load(train(None, routing(method=request.param), tmp_path_factory.mktemp("routing")).latest)


@st.composite
def batches(draw):
    count, customers, capacity = draw(st.integers(1, 3)), draw(st.integers(1, 12)), draw(st.integers(1, 30))
    row = st.lists(st.integers(0, capacity), min_size=customers, max_size=customers)
    demands = torch.tensor([[0, *draw(row)] for _ in range(count)])
    torch.manual_seed(draw(st.integers(0, 1000)))
    places = torch.randint(draw(st.sampled_from([1, 3, 100])), (count, customers + 1, 2)) / 100  # also on one spot
    return Batch(places=places, demands=demands, capacity=torch.full([count], capacity))


@settings(max_examples=60)
@given(batches(), st.booleans(), st.booleans(), st.sampled_from([1, 1, 1000, math.nan]))
def test_every_rollout_serves_each_customer_once_within_capacity(batch, dynamic, sample, scale):
    policy = AttentionPolicy(AttentionSpec(**SMALL), dynamic).requires_grad_(False)
    policy.node.weight *= scale
    rollout = roll_out(policy, batch, sample=sample, all_starts=True)
    for row, (places, demands) in enumerate(zip(batch.places.tolist(), batch.demands.tolist(), strict=True)):
        tours = rollout.tours[row].tolist()
        assert dynamic or [tour[1] for tour in tours] == list(range(1, len(places)))
        for tour, cost in zip(tours, rollout.costs[row].tolist(), strict=True):
            assert tour[0] == tour[-1] == 0
            assert sorted(filter(None, tour)) == list(range(1, len(places)))
            assert max(sum(demands[stop] for stop in route) for _, route in groupby(tour, bool)) <= batch.capacity[row]
            assert cost == pytest.approx(sum(math.dist(places[a], places[b]) for a, b in pairwise(tour)), abs=1e-4)


@pytest.mark.parametrize("dynamic", [True, False])
def test_a_tours_log_probability_is_how_often_it_is_sampled(dynamic):
    torch.manual_seed(0)
    policy, count = AttentionPolicy(AttentionSpec(**SMALL), dynamic).requires_grad_(False), 4000
    policy.node.weight *= 3
    one = Batch(places=torch.rand(1, 4, 2), demands=torch.tensor([[0, 2, 2, 3]]), capacity=torch.tensor([5]))
    batch = Batch({name: each.expand(count, *each.shape[1:]) for name, each in one.items()})
    rollout = roll_out(policy, batch, sample=True, record=True)
    chances = sum(leg.log_probability(policy) for leg in rollout.legs).exp()[:, 0]
    _, which, counts = rollout.tours[:, 0].unique(dim=0, return_inverse=True, return_counts=True)
    assert len(counts) > 5
    torch.testing.assert_close(counts[which] / count, chances, atol=0.025, rtol=0)


def test_memory_efficient_gives_the_plain_gradient_and_keeps_no_graph():
    spec = RoutingSpec(kind="routing")
    plain, batch = DynamicAttention(spec), Rows.of(draw_instances(spec, 8, 0)).chunk(0, 8)
    plain.weight, plain.baseline.average = 0.5, torch.tensor(12.0)
    (lean := copy.deepcopy(plain)).spec.memory_efficient = True
    gradients, held = [], []
    for trainer in (plain, lean):
        torch.manual_seed(1)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):  # noqa: B023
            pieces = trainer.objective(batch)
            first = next(pieces)
        for piece in (first, *pieces):
            piece.parts["policy"].backward()
        gradients.append(torch.cat([each.grad.flatten() for each in trainer.policy.parameters()]))
        held.append(sum(each.numel() for each in saved))
    assert gradients[0].abs().max() > 0.01
    assert (gradients[0] - gradients[1]).abs().max() < 1e-5
    assert held[1] < held[0] / 2


@given(st.integers(2, 500), st.floats(-0.5, 0.5), st.integers(0, 1000))
def test_the_t_test_agrees_with_scipys(count, shift, seed):
    random = np.random.default_rng(seed)
    theirs = random.normal(7, 1, count)
    ours = theirs + random.normal(shift, 0.3, count)
    expected = scipy.stats.ttest_rel(ours, theirs, alternative="less").pvalue
    assert p_value(ours.tolist(), theirs.tolist()) == pytest.approx(expected, rel=1e-6, abs=1e-300)


def test_the_same_tours_are_no_evidence():
    assert p_value([6.0, 7.0], [6.0, 7.0]) == 1


def test_the_baseline_warms_up_and_each_change_is_an_event(tmp_path):
    spec = routing(5, warmup_epochs=2, instances_per_epoch=320) | {"optimizer": {"lr": 0.01}}
    recorder = train(None, spec, tmp_path)
    assert [epoch["train/baseline_weight"] for epoch in recorder.epochs] == [0, 0.5, 1, 1, 1]
    changes = [epoch["train/baseline_replaced"] for epoch in recorder.epochs]
    assert changes == [epoch["train/baseline_p_value"] < 0.05 for epoch in recorder.epochs]
    assert 0 < sum(changes) == sum("becomes the baseline" in event for event in recorder.events) < 5


@pytest.mark.parametrize(("customers", "capacity"), [(5, 20), (20, 30), (50, 40), (75, 45), (100, 50), (2000, 150)])
def test_the_capacity_follows_the_papers(customers, capacity):
    assert RoutingSpec(kind="routing", customers=customers).capacity == capacity


def test_uploaded_instances_of_several_sizes_are_scored_in_their_own_units(tmp_path):
    files = {"set/four.vrp": CLEAN, "set/four.sol": "Cost 133", "set/bakery.vrp": BAKERY.read_text()}
    recorder = train(
        None, routing() | {"data": {"validation": written({"set.zip": zipped(files)}, tmp_path)}}, tmp_path
    )
    model, folder = load(recorder.latest), Path(written(files, tmp_path), "set")
    costs = [model.solve(folder / name, "greedy").cost for name in ("bakery.vrp", "four.vrp")]
    assert recorder.epochs[0]["val/cost"] == sum(costs) / 2
    assert [(plan.name, plan.cost) for plan in recorder.figures["val-routes"].plans] == [
        ("bakery", costs[0]),
        ("four", costs[1]),
    ]


def test_an_instance_that_cannot_be_solved_fails_the_job_before_its_first_step(tmp_path):
    data = {"validation": written({"heavy.vrp": CLEAN.replace("4 7", "4 11")}, tmp_path)}
    with pytest.raises(TrainingError, match=r"heavy\.vrp: node 4 has the demand 11") as caught:
        train(None, routing() | {"data": data}, tmp_path)
    assert caught.value.kind == "data"


def test_a_warm_start_goes_on_to_more_customers_with_the_earlier_network(tmp_path):
    first = train(None, routing(), tmp_path)
    spec = routing(customers=9) | {"warm_start": str(first.latest), "optimizer": {"lr": 1e-9}}
    del spec["trainer"]["network"]
    assert largest_difference(train(None, spec, tmp_path).weights, first.weights) < 1e-6


def test_a_wider_search_is_never_worse_and_a_seed_repeats_it(model):
    greedy = model.solve(BAKERY, "greedy").cost
    assert model.solve(BAKERY, "greedy", seed=1).cost == greedy
    sampled = [model.solve(BAKERY, samples=100, seed=seed) for seed in (0, 0, 1)]
    assert max(each.cost for each in (*sampled, model.solve(BAKERY))) <= greedy
    assert sampled[0].routes == sampled[1].routes


def test_the_default_search_is_the_best_of_the_eight_mirror_images(model):
    random = np.random.default_rng(0)
    places, demands = random.random((15, 2)), np.array([0, *random.integers(1, 10, 14)])
    images = [each * [x, y] for each in (places, places[:, ::-1]) for x in (1, -1) for y in (1, -1)]
    costs = [model.solve(Instance("image", each, demands, 30), "greedy").cost for each in images]
    assert model.solve(Instance("given", places, demands, 30)).cost == pytest.approx(min(costs))
    assert min(costs) < max(costs) - 0.01


def test_the_routes_do_not_depend_on_the_scale(model):
    random = np.random.default_rng(0)
    places, demands = random.random((15, 2)), np.array([0, *random.integers(1, 10, 14)])
    small, large = Instance("a", places, demands, 30), Instance("b", places * 2**20 - 2**22, demands * 1000, 30_000)
    assert model.solve(small, "greedy").routes == model.solve(large, "greedy").routes


def test_a_large_instance_is_solved_in_sectors(model, monkeypatch):
    monkeypatch.setattr("paceline_trainers.families.routing.solving.SECTOR_CUSTOMERS", 20)
    angles = np.random.default_rng(0).permutation(np.arange(60) % 20 * 0.05 + np.arange(60) // 20 * 2)
    places = np.array([(0, 0), *zip(np.cos(angles), np.sin(angles), strict=True)])
    routes = model.solve(Instance("three towns", places, np.arange(61).clip(max=1), 100), "greedy").routes
    assert sorted(stop for route in routes for stop in route) == list(range(1, 61))
    assert all(np.ptp(angles[np.array(route) - 1]) < 1 for route in routes)


def test_a_solution_with_too_many_vehicles_is_not_written_and_the_others_are(model, tmp_path):
    files = {f"{name}.vrp": CLEAN.replace("TYPE : CVRP", f"VEHICLES : {count}") for name, count in (("a", 1), ("b", 9))}
    with pytest.raises(PacelineError, match=r"1 of 2 instances:\na: the file has 1 VEHICLES"):
        list(model.solver(None, None, 0).write(Path(written(files, tmp_path)), tmp_path / "out"))
    assert [path.name for path in (tmp_path / "out").glob("*.sol")] == ["b.sol"]


def test_a_dearer_solution_that_fits_the_vehicles_beats_a_cheaper_one(model):
    # Only a 6 with a 4 fills two vehicles, and each 6 is far from both of the 4s.
    places, demands = np.array([[0, 0], [9, 0], [9, 1], [-9, 0], [-9, 1.0]]), np.array([0, 6, 6, 4, 4])
    free, two = (model.solve(Instance("i", places, demands, 10, vehicles=each), samples=400) for each in (None, 2))
    assert (len(free.routes), len(two.routes), free.cost < two.cost) == (3, 2, True)


def test_a_folder_of_instances_gives_a_folder_of_solutions(model, tmp_path):
    tiny = CLEAN.replace("30 40", "0.3 0.4").replace("30 42.5", "0.3 0.5").replace("-10 10", "-0.1 0.1")
    source = Path(written({"four.vrp": CLEAN, "tiny.vrp": tiny}, tmp_path))
    news = "\n".join(model.solver(None, None, 0).write(source, tmp_path / "out"))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["four.sol", "tiny.sol"]
    assert news.count("coarse at this scale") == 1
    for out, cause in (("one.sol", "holds 2 instances; give a folder"), ("routes.csv", "a .sol file or a folder")):
        with pytest.raises(PacelineError, match=cause):
            list(model.solver(None, None, 0).write(source, tmp_path / out))


def test_what_a_routing_model_cannot_do_is_said(model, tmp_path):
    for call in (lambda: model.predict([[1, 2]]), lambda: model.report(BAKERY), lambda: export(model, tmp_path / "m")):
        with pytest.raises(PacelineError, match="takes no rows"):
            call()
    with pytest.raises(PacelineError, match="only for the search `sample`"):
        model.solve(BAKERY, "greedy", samples=5)
    with pytest.raises(PacelineError, match="symmetries"):
        model.solve(BAKERY, "symmetry")
