"""What the trainers of encoders share: their views, their batches, and the review of their embeddings."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline.formats.figures import Figure
from paceline.formats.files.streams import DataError
from paceline.spec import BestSpec
from paceline.spec.families.representation import RepresentationSpec, ViewSpec
from paceline_trainers.data.description import Description
from paceline_trainers.data.targets import UNLABELLED
from paceline_trainers.engine import Batch, Losses, Rows, Run, Source, Stateful, Trainer, TrainingError
from paceline_trainers.engine.batches import at_random
from paceline_trainers.families import pictures
from paceline_trainers.families.predictor import Predictor
from paceline_trainers.families.representation import probe
from paceline_trainers.families.representation.networks import choose
from paceline_trainers.families.representation.views import ViewMaker

REVIEWED = 1000
ASKED = 5000
"""The probe is scored on about so many rows at most."""
COLOURS = 10
COLLAPSED = 0.03
TINY_SIDE = 16
"""A smaller image is most likely a glyph, which a flip or a deep crop would turn into another."""
ADVICE = (
    "The embeddings have collapsed: their spread is {:.2g}, so every row gets nearly the same one. Try {}, a lower "
    "optimizer.lr, or a milder trainer.augment."
)


class Representation(Trainer):
    best = BestSpec(metric="val/probe_accuracy")
    remedy: str
    """Against collapse."""

    def __init__(self, spec: RepresentationSpec, data: Description) -> None:
        changes = spec.augment or ViewSpec()
        self.views = ViewMaker(changes, data.inputs), ViewMaker(changes, data.second or data.inputs)
        self.classes = [str(label) for label in data.target.classes] if data.target else []
        self._alarm = _Alarm()
        self.state: dict[str, Stateful] = {"views": nn.ModuleList(self.views), "alarm": self._alarm}
        self._common = spec

    @abstractmethod
    def embed(self, chunk: Batch) -> Mapping[str, Tensor]:
        """What the objective needs of each row. The chunk has no labels."""

    @abstractmethod
    def objective(self, whole: Batch) -> Losses: ...

    def steps_per_epoch(self, run: Run) -> int:
        return max(len(run.source or ()) // run.batch_size, self._common.min_steps_per_epoch)

    def step(self, run: Run) -> None:
        # The short batch at the end of a pass would make another loss of it, with fewer negatives or none.
        if (batch := run.draw()).rows < min(run.batch_size, len(batch.source)):
            batch = run.draw()
        run.update_jointly(self._embed_unlabelled, self.objective, batch)

    def pair(self, chunk: Batch) -> tuple[Tensor, Tensor]:
        return self.views[0](chunk.inputs), self.views[1](chunk.get("second", chunk.inputs))

    def encoded(self, network: nn.Module, rows: Tensor, width: int) -> Tensor:
        outputs: Tensor = network(rows).float()
        if outputs.shape != (expected := (rows.shape[0], width)):
            given = tuple(outputs.shape)
            raise TrainingError("user_code", f"the network gives the shape {given}, and must give {expected}")
        return outputs

    def review(self, run: Run, source: Source) -> tuple[Mapping[str, float], Mapping[str, Figure]]:
        rows = torch.randperm(len(source))[:REVIEWED]
        seen = run.map(self._seen, Rows(source, rows))
        shown = Rows(source, rows[: 4 * pictures.COLUMNS if self.views[0].space else pictures.MAX_DOTS])
        views = run.map(lambda chunk: dict(zip(("first", "second"), self.pair(chunk), strict=True)), shown)
        scores = {"spread": probe.spread(seen.embeddings)} if seen.rows > 1 else {}
        figures = {"embeddings": self._plot(seen), "views": self._show(views.first, views.second)}
        return scores | (self._probe(run, source) if self.classes else {}), figures

    def notices(self, values: Mapping[str, float]) -> Mapping[str, str]:
        spread = values.get("val/spread", values.get("train/spread", 1.0))
        before, self._alarm.raised = self._alarm.raised, spread < COLLAPSED
        return {"collapse": ADVICE.format(spread, self.remedy)} if self._alarm.raised and not before else {}

    def _embed_unlabelled(self, chunk: Batch) -> Mapping[str, Tensor]:
        return self.embed(Batch({name: each for name, each in chunk.items() if name != "targets"}))

    def _seen(self, chunk: Batch) -> Batch:
        return Batch(embeddings=self.predict(chunk), **({"targets": probe.targets_of(chunk)} if self.classes else {}))

    def _probe(self, run: Run, source: Source) -> dict[str, float]:
        assert run.source
        classes, training = len(self.classes), at_random(run.source)
        taught = probe.labelled_rows(run, training, classes, self._common.probe_labels)
        asked = probe.labelled_rows(run, source, classes, self._common.probe_labels + ASKED // classes)
        asked = asked[~torch.isin(asked, taught)] if source is training else asked
        if not (len(taught) and len(asked)):
            return {}
        known, new = run.map(self._seen, Rows(training, taught)), run.map(self._seen, Rows(source, asked))
        return {"probe_accuracy": probe.probe_accuracy(known, new)} if len(known.targets.unique()) > 1 else {}

    def _plot(self, seen: Batch) -> Figure:
        (places,), names = pictures.components(seen.embeddings), self.classes[:COLOURS]
        targets = seen.targets.cpu() if names else torch.full([seen.rows], UNLABELLED)
        groups = {"(no label)": places[targets == UNLABELLED], "(other classes)": places[targets >= COLOURS]}
        grey = list(groups) if names else []
        groups |= {name: places[targets == number] for number, name in enumerate(names)}
        return pictures.scatter(pictures.COMPONENTS, {name: each for name, each in groups.items() if len(each)}, grey)

    def _show(self, first: Tensor, second: Tensor) -> Figure:
        one, other = (view.space for view in self.views)
        if one and other and first.shape == second.shape:
            return pictures.stacked(one(first), other(second), ["first view", "second view"])
        places = torch.stack([pictures.components(each)[0][:, 0] for each in (first, second)], 1)
        return pictures.scatter(("the first view's main component", "the second view's"), {"rows": places})


class _Alarm(nn.Module):
    """Whether the last epoch ended in collapse, so that the user is told once."""

    raised = False

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.raised)

    def set_extra_state(self, state: Tensor) -> None:
        self.raised = bool(state)


class EncoderPredictor(Predictor):
    squeezes = False


def resolve_encoder(options: RepresentationSpec, data: Description, **defaults: Any) -> RepresentationSpec:
    """The options with a network, an augmentation, and those of the `defaults` that their method takes."""
    data.check_has_inputs()
    if data.train_rows < 2:
        raise DataError(f"{options.method} compares rows, and there is only one to train on")
    augment = options.augment or _default_augment(data)
    has_images = data.has_images or (data.second and len(data.second.network_shape) == 3)
    if (changes := augment.only_for_images()) and not has_images:
        raise DataError(f"trainer.augment: {', '.join(changes)} need images; other rows take noise and swap")
    options = options.replace(network=choose(options.network, data.shape), augment=augment)
    return options.fill(**{name: defaults[name] for name in options.only_for.get(options.method, ())})


def _default_augment(data: Description) -> ViewSpec:
    if data.second:
        return ViewSpec(noise=0.3, swap=0.1)
    if not data.has_images:
        return ViewSpec(noise=0.2, swap=0.3)
    if min(data.shape[1:]) < TINY_SIDE:
        return ViewSpec(crop=0.7, color=0.3, noise=0.3, swap=0.2)
    return ViewSpec(crop=0.5, flip=True, color=0.5, gamma=2.5, erase=0.5)
