"""The pretrained model that a job's network begins as, and what its defaults need to know of it."""

from pathlib import Path

from pydantic import Field, PrivateAttr

from paceline.formats.pretrained import TEMPLATE, BaseFiles


class PretrainedBase(BaseFiles):
    parameters: int = 0
    """Beside the embeddings."""
    head: list[str] = Field([])
    """The modules that are new for the task."""
    mean_tokens: float = 0.0
    most_tokens: int = 0
    """These two are of the training rows."""
    packed_rows: int = 0
    """How many rows the training documents fill, or 0 if they are not packed. For a stream, it is an estimate."""
    chats: bool = False
    """Whether a language model was trained through its chat template."""
    rules: int = 2
    """The version of the rules that the job began with, by which its rows are read and its layers get adapters."""

    # Private, so that no manifest can set them.
    _folder: Path = PrivateAttr()
    _half: bool = PrivateAttr(False)
    _template: Path | None = PrivateAttr(None)

    @property
    def folder(self) -> Path:
        """Its files on this machine. The weights are among them, unless a checkpoint is about to replace them all."""
        return self._folder

    @property
    def half(self) -> bool:
        """Whether frozen weights are held in bf16."""
        return self._half

    def place(self, folder: Path, half: bool = False) -> None:
        self._folder, self._half = folder, half

    def carry_template(self, file: Path) -> None:
        """The tokenizer in each checkpoint gets this chat template, in place of its own."""
        self._template = file

    def copies(self) -> dict[str, Path]:
        own = {f"tokenizer/{TEMPLATE}": self._template} if self._template else {}
        return {carried: self.folder / name for carried, name in self.carried.items()} | own
