"""Starts a job's processes, wherever its worker's settings and its spec say that they run."""

import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from paceline_worker.limits.cgroups import enter
from paceline_worker.runtime.image import Image
from paceline_worker.runtime.network import Network
from paceline_worker.runtime.sandbox import Sandbox
from paceline_worker.runtime.view import Exposure, Invocation


class Runtime(BaseModel):
    """Plain data, so that it reaches a script's agent. With no layer, processes run on the host."""

    view: Exposure = Exposure()
    sandbox: Sandbox | None = None
    network: Network | None = None
    """None for the host's."""
    cgroups: set[Path] = set()
    image: Image | None = None
    """No layer of `spawn`, as a script's keeper stays outside it: see `Image.enter`."""

    @property
    def is_confined(self) -> bool:
        """Whether its processes see only `view` of the service's and the users' files."""
        return bool(self.sandbox or self.image)

    def showing(self, readable: Iterable[Path] = (), writable: Iterable[Path] = ()) -> Self:
        more = {"readable": {*self.view.readable, *readable}, "writable": {*self.view.writable, *writable}}
        return self.model_copy(update={"view": self.view.model_copy(update=more)})

    def reaching(self, host: str, port: int) -> Self:
        return self.model_copy(update={"network": self.network and self.network.opening(host, port)})

    def spawn(
        self, words: Sequence[str], variables: Mapping[str, str], cwd: Path = Path("/"), **options: Any
    ) -> "subprocess.Popen[bytes]":
        """Start a command in a session of its own. The options are those of `Popen`."""
        call = Invocation(words, variables, cwd)
        if self.sandbox:
            call = self.sandbox.wrap(call, self.view)
        if self.network:
            call = self.network.wrap(call)
        options["pass_fds"] = [*options.get("pass_fds", ()), *call.descriptors]
        if self.cgroups:
            options["preexec_fn"] = partial(enter, self.cgroups)
        try:
            return subprocess.Popen(call.words, env=call.variables, cwd=call.cwd, start_new_session=True, **options)
        finally:
            for descriptor in call.descriptors:
                os.close(descriptor)
