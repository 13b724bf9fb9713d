"""The schema of a job that predicts with another job's checkpoint."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from paceline.names import Precision
from paceline.spec.data import Streaming
from paceline.spec.decisions import Decisions
from paceline.spec.fields import ANY_CASE, Count, Name, Section, listed, refuse
from paceline.spec.job import JobSpec
from paceline.spec.parents import DataName
from paceline.spec.problems import SpecError
from paceline.spec.resources import NO_DEVICE
from paceline.spec.script import ScriptSpec
from paceline.spec.workload import SourceJob, WarmStartSpec, WorkloadSpec


class PredictionsSpec(WarmStartSpec):
    field = "predict"
    is_input = True

    job: Name = Field(description="The id of the job that trained the model.")
    data: DataName = Field(description="The dataset to predict for.")
    keep: Annotated[list[Name], BeforeValidator(listed)] = Field(
        [], max_length=1000, description="Columns to copy to the output."
    )
    format: Annotated[Literal["parquet", "csv"], ANY_CASE] = Field(
        "parquet", exclude_if=lambda form: form == "parquet", description="Of the files that it writes."
    )
    max_new_tokens: Count | None = Field(None, description="For a language model. By default 256.")
    stream: Streaming = Field("auto", exclude_if=lambda way: way == "auto", description="As `data.stream`.")
    precision: Annotated[Precision, ANY_CASE] = Field(
        "auto", exclude_if=lambda way: way == "auto", description="By default bf16 for a large model on a GPU."
    )
    trust_code: bool = Field(False, description="Run the model's own code. For a job of your own this is implied.")


class _Predictions(Section):
    # A base of its own, so that these fields come first wherever a spec is shown.
    name: Name | None = None
    predict: PredictionsSpec


class PredictSpec(WorkloadSpec, _Predictions):
    """A job that predicts."""

    runner = "paceline_worker.processes:Prediction"

    @model_validator(mode="after")
    def _fits_a_prediction(self) -> Self:
        wrong = self.environment_faults(has_own_code=True, has_code=False)
        for name in ("every_epochs", "every_steps"):
            if getattr(self.checkpoint, name):
                wrong["checkpoint", name] = "does not apply to a prediction; set every_seconds"
        refuse(wrong if self.resources.devices else wrong | NO_DEVICE)
        return self

    @property
    def kind(self) -> str:
        return "predict"

    def uploads(self) -> dict[str, str]:
        return {"data": str(self.predict.data)}

    def why_not_streamed(self) -> str | None:
        return None

    def field_of(self, role: str) -> str:
        return f"predict.{role}"

    def factories(self) -> list[str]:
        has_environment = self.packages or self.env or self.secrets
        return ["predict.job"] if self.predict.trust_code or has_environment else []

    def starts_from(self) -> WarmStartSpec:
        return self.predict

    def given_decisions(self, decided: Decisions) -> Self:
        chosen = [each.value for path, each in decided.items() if path == "predict.precision"]
        if len(decided) > 1 or chosen not in (["fp32"], ["bf16"]):
            return super().given_decisions(decided)
        return self.replace(predict=self.predict.replace(precision=chosen[0]))

    def given_source(self, source: SourceJob) -> Self:
        trained = source.spec
        named = self.replace(name=self.name or f"predict-{trained.name}"[:200])
        if isinstance(trained, ScriptSpec):  # transformers loads what it saved, so none of its code runs
            return named
        if not isinstance(trained, JobSpec) or trained.trainer.reads == "instances":
            raise SpecError({"predict.job": f"is a {trained.kind} job, whose checkpoint does not predict for rows"})
        if not trained.factories():
            return named
        if not (source.is_own or self.predict.trust_code):
            why = "the model has another user's code, which would run with your data and the secrets that you name"
            raise SpecError({"predict.trust_code": f"must be true, as {why}"})
        # The source's secrets are its owner's, and are never taken over.
        variables = {name: value for name, value in trained.env.items() if name not in self.secrets} | self.env
        trusting = self.predict.replace(trust_code=True)
        if trained.data.dataset:
            if trusting.stream is True:
                raise SpecError({"predict.stream": "cannot be true, as the model's own Dataset reads whole files"})
            trusting = trusting.replace(stream=False)
        return named.replace(predict=trusting, packages=self.packages or source.packages, env=variables)
