"""A visit is a user's look inside a running attempt, on one of its workers: for its stacks, a command or a port.

Both ends dial the API, which passes their messages on. For a command or a port those carry a `Tunnel`.
"""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BaseModel, Field, field_validator

from paceline.spec.fields import NOT_BOOLEAN, Name, Section

MAX_MESSAGE_BYTES = 256 << 10
WAIT_SECONDS = 2.0
"""How long a call waits for a message, or for the room to leave one."""
MAX_COMMAND_CHARACTERS = 100_000

Extent = Annotated[int, Field(ge=0, le=65_535), NOT_BOOLEAN]


class TerminalShape(Section):
    rows: Extent = 24
    columns: Extent = 80
    term: str = Field("xterm", pattern=r"^[\w.+-]{1,100}$", description="The value of TERM.")


class _OnAWorker(Section):
    worker: Name | None = Field(None, description="By default, the job's first.")


class ExecVisit(_OnAWorker):
    kind: Literal["exec"] = "exec"
    command: list[str] = Field([], description="A program and its arguments. With none, a shell.")
    terminal: TerminalShape | None = Field(None, description="With none, the command has pipes.")

    @field_validator("command")
    @classmethod
    def _can_run(cls, words: list[str]) -> list[str]:
        if len(line := " ".join(words)) > MAX_COMMAND_CHARACTERS:
            raise ValueError(f"may have up to {MAX_COMMAND_CHARACTERS:,} characters")
        if "\0" in line or line.encode(errors="replace").decode() != line:
            raise ValueError("must be UTF-8 text, with no NUL character")
        return words


class ForwardVisit(_OnAWorker):
    kind: Literal["forward"] = "forward"
    port: Annotated[int, Field(ge=1, le=65_535), NOT_BOOLEAN]


class StacksVisit(Section):
    kind: Literal["stacks"] = "stacks"


Visit = Annotated[ExecVisit | ForwardVisit | StacksVisit, Field(discriminator="kind")]


class StackFrame(BaseModel):
    function: str
    file: str
    line: int


class ThreadStack(BaseModel):
    name: str
    frames: list[StackFrame] = Field(description="The innermost call comes first.")


class ProcessStacks(BaseModel):
    pid: int = Field(description="As the job itself sees it.")
    rank: int | None = None
    command: str
    threads: list[ThreadStack] = []
    error: str | None = Field(None, description="Why it has no stack.")

    @property
    def title(self) -> str:
        return f"{self.pid}" if self.rank is None else f"{self.pid}, rank {self.rank}"

    def lines(self) -> Iterator[str]:
        """What goes below its title."""
        if self.error:
            yield f"  No stack: {self.error}."
        for thread in self.threads:
            yield f"  Thread {thread.name}"
            yield from (f"    {each.function} ({each.file}:{each.line})" for each in thread.frames)


class WorkerStacks(BaseModel):
    worker: str = ""
    processes: list[ProcessStacks] = []
    error: str | None = Field(None, description="Why some or all of its processes are missing.")
