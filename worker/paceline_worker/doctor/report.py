"""What `paceline doctor --train` found, as a table and as a report to attach to a bug."""

import os
import platform
import re
from dataclasses import asdict, dataclass, field
from importlib.metadata import version

from paceline import __version__
from paceline_worker.doctor.checks import Finding
from paceline_worker.doctor.drills import Json
from paceline_worker.doctor.training import MOST_RANKS, Verdict

PACKAGES = ("torch", "transformers", "peft", "numpy", "gymnasium")
_TUNING = re.compile(r"(CUBLAS|CUDA|GLOO|GOMP|MKL|NCCL|OMP|PYTORCH|TORCH|TORCHINDUCTOR|TRITON)_")
_NUMBERS = re.compile(r"-?\d{0,4}([,.:]\d{1,4}){0,15}")
"""The only values of variables that are shown, as any other might be a secret."""


@dataclass
class Checkup:
    findings: list[Finding]
    worker: Json = field(default_factory=dict)
    """Empty if a check failed, so that nothing was trained."""
    verdicts: list[Verdict] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def ranks(self) -> int:
        return int(min(self.worker["devices"], MOST_RANKS))

    @property
    def passed(self) -> bool:
        return all(each.passed for each in self.verdicts) and all(each.status != "failed" for each in self.findings)

    def heading(self) -> str:
        several = f"{self.ranks} ranks"
        return _row("job", "killed", "resumed at", several, "rows/s on 1", f"on {self.ranks}")

    def row(self, verdict: Verdict) -> str:
        step = f"{verdict.resumed_at} of {verdict.steps}" if verdict.resumed_at else "-"
        speeds = (f"{speed:,.0f}" if (speed := verdict.rows_per_second.get(n)) else "-" for n in (1, self.ranks))
        return _row(verdict.name, verdict.resumed, step, verdict.on_several, *speeds)

    def conclusion(self) -> list[str]:
        lines = [f"{each.name}: {note}" for each in self.verdicts for note in each.notes]
        lines.append(f"Not compared: {'; '.join(self._left_out())}.")
        wrong = [each.check for each in self.findings if each.status == "failed"]
        wrong += [each.name for each in self.verdicts if not each.passed]
        result = f"FAILED: {', '.join(wrong)}." if wrong else "Every job that was compared has the same bits."
        return [*lines, f"{result} That took {self.seconds:.0f} s." if self.worker else result]

    def _left_out(self) -> list[str]:
        if not self.worker:
            return ["any job, as a check failed"]
        gpus = sum(each.check.startswith("cuda:") for each in self.findings)
        if self.worker["accelerator"] == "cpu":
            devices = ["anything on a GPU"]
        elif gpus == 1:
            devices = ["NCCL and a second GPU, as both ranks shared the only one through gloo"]
        else:
            devices = [f"the GPUs after the first {MOST_RANKS}"] if gpus > MOST_RANKS else []
        return [*devices, "jobs that span machines", "compiled steps"]

    def machine(self) -> Json:
        tuning = {name: value for name, value in sorted(os.environ.items()) if _TUNING.match(name)}
        return {
            "paceline": __version__,
            "python": platform.python_version(),
            "system": platform.platform(),
            **{name: version(name) for name in PACKAGES},
            **{name: self.worker.get(name) for name in ("platform", "accelerator", "devices", "threads")},
            **{name: value if _NUMBERS.fullmatch(value) else "(set)" for name, value in tuning.items()},
        }

    def as_json(self) -> Json:
        return {
            "passed": self.passed,
            "machine": self.machine(),
            "checks": [each._asdict() for each in self.findings],
            "jobs": [asdict(each) for each in self.verdicts],
            "not_compared": self._left_out(),
            "seconds": self.seconds,
        }

    def as_text(self) -> str:
        sections = [
            [f"{name}: {value}" for name, value in self.machine().items()],
            list(map(str, self.findings)),
            [self.heading(), *map(self.row, self.verdicts)] if self.worker else [],
            self.conclusion(),
            *([f"{each.name}:", *each.details] for each in self.verdicts if each.details),
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _row(name: str, resumed: str, step: str, several: str, alone: str, together: str) -> str:
    return f"{name:20} {resumed:8} {step:12} {several:8} {alone:>12} {together:>9}"
