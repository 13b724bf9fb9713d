"""The family of routing policies."""

from paceline.formats.checkpoint import CheckpointError
from paceline.names import SearchKind
from paceline_trainers.families.family import Family
from paceline_trainers.families.predictor import Predictor
from paceline_trainers.families.routing.dynamic_attention import DynamicAttention
from paceline_trainers.families.routing.instances import InstanceLoader
from paceline_trainers.families.routing.solver import Solver
from paceline_trainers.families.routing.trainer import Pomo, Routing

METHODS = {"dynamic_attention": DynamicAttention, "pomo": Pomo}


class _RoutingPredictor(Predictor):
    trainer: Routing

    def check_takes_rows(self) -> None:
        use = "use `paceline predict` on a VRPLIB file, or `solve`"
        raise CheckpointError(f"a routing model takes no rows, as it builds routes stop by stop; {use}")

    def solver(self, search: SearchKind | None, samples: int | None, seed: int) -> Solver:
        return Solver(self.trainer.policy, search, samples, seed)


FAMILY = Family(lambda options, _: METHODS[options.method](options), loader=InstanceLoader, predictor=_RoutingPredictor)
