"""Predictions for a dataset of any size: a block at a time on each rank, and written as files of a table."""

import io
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from paceline.formats.files.streams import DataError
from paceline.formats.tables.columns import column_finder
from paceline.formats.tables.opening import connect
from paceline.formats.tables.spreadsheet import write_columns
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.inference import Fetched
from paceline_trainers.data.streaming.index import awaited
from paceline_trainers.data.tables import cells
from paceline_trainers.data.truths import Truths
from paceline_trainers.engine import Group, Source, TrainingError
from paceline_trainers.families.predictor import Predictor, beside
from paceline_trainers.inference.evaluation import FAULT, UNSEEN, Arrays, joined
from paceline_trainers.inference.pieces import Pieces, number_type

OUTPUTS = "outputs"


class _Piece(NamedTuple):
    source: Source
    kept: dict[str, NumpyArray]
    truths: Truths | str | None
    """Or why they cannot be read."""
    resources: ExitStack


class BatchPrediction:
    """The blocks are those of `paceline predict`, so the values depend neither on the ranks nor on any restart.

    A streamed dataset comes in pieces, and a thread reads the next one meanwhile. Any other is one piece.
    """

    def __init__(
        self, predictor: Predictor, dataset: Fetched, keep: Sequence[str], group: Group, max_new_tokens: int | None
    ) -> None:
        self._predictor, self._dataset, self._keep, self._group = predictor, dataset, keep, group
        self._max_new_tokens, self._thread = max_new_tokens, ThreadPoolExecutor(1, "pieces")
        self._opened: dict[int, Future[_Piece]] = {}
        self._unwritten: list[dict[str, NumpyArray]] = []
        self._evaluated: list[Arrays] = []
        # A model with a target writes no tokens, and says so when it is asked for its outputs.
        self.scorer = None if max_new_tokens and predictor.target else predictor.scorer(max_new_tokens)
        self._pieces, self._listed_truths = None, None
        if dataset.location.ranged:
            self._pieces = Pieces(dataset, predictor.spec, predictor.data, predictor.block_rows)
            if self.scorer and (metadata := self._pieces.metadata()):
                self._listed_truths = self._truths(metadata)
            self.rows, self._size = self._pieces.rows, self._pieces.size
            self._types = dict(zip(keep, self._pieces.number_types(keep), strict=True))
        else:
            self._opened[0] = Future()
            self._opened[0].set_result(whole := self._read(dataset))
            self.rows = self._size = len(whole.source)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        for number in list(self._opened):
            self._drop(number)

    def _truths(self, dataset: Fetched, source: Source | None = None) -> Truths | str | None:
        """A target that cannot be read costs the job its scores, and not its predictions."""
        try:
            return self.scorer.truths(dataset, source) if self.scorer else None
        except (DataError, TrainingError) as error:
            return str(error)

    def _read(self, dataset: Fetched, start: int = 0, rows: int | None = None) -> _Piece:
        dataset = replace(dataset, verbatim=[*self._keep, *(self.scorer.verbatim if self.scorer else ())])
        source, kept = (stack := ExitStack()).enter_context(self._predictor.open(dataset, True, self._keep))
        source.to(self._predictor.seat.device)
        find = column_finder(self._keep)
        for name, column in kept.items() if self._group.rank == 0 else ():
            dtype = self._types.get(find(name) or "") if self._pieces else number_type(column)
            kept[name] = column[:rows].astype(dtype) if dtype else column
        listed = self._listed_truths
        truths = listed[start : start + len(source)] if isinstance(listed, Truths) else listed
        return _Piece(source, kept, truths or self._truths(dataset, source), stack)

    def _piece(self, number: int) -> _Piece:
        for each in (number, number + 1):
            if (pieces := self._pieces) and each not in self._opened and each * self._size < self.rows:
                self._opened[each] = self._thread.submit(self._open_piece, pieces, each)
        return awaited(self._opened[number], self._dataset.alive)

    def _open_piece(self, pieces: Pieces, number: int) -> _Piece:
        start = number * self._size
        return self._read(Fetched(pieces.open(number), lambda: None), start, min(self._size, self.rows - start))

    def _drop(self, number: int) -> None:
        if (future := self._opened.pop(number, None)) and not (future.cancelled() or future.exception()):
            future.result().resources.close()

    def outputs(self, start: int, flags: Sequence[bool]) -> tuple[NumpyArray, list[bool]]:
        """The outputs of one block for each rank, from the row `start`, and which of the flags any rank has set."""
        (number, at), size = divmod(start, self._size), self._predictor.block_rows
        piece, first = self._piece(number), at + self._group.rank * size
        rows = range(first, min(first + size, self._size, self.rows - number * self._size))
        everyones, raised = self._gather(self._block(piece, rows) if rows else {}, flags)
        outputs = everyones.pop(OUTPUTS)
        if self._group.rank == 0:
            self._evaluated.append(everyones)
            self._unwritten.append({name: each[at : at + len(outputs)].copy() for name, each in piece.kept.items()})
        if self._pieces and number - 1 in self._opened:  # only now is every rank past it
            self._drop(number - 1)
            self._pieces.drop(number - 1)
        return outputs, raised

    def _block(self, piece: _Piece, rows: range) -> dict[str, NumpyArray]:
        """The outputs, and what an `Evaluation` needs of these rows."""
        found, truths = dict[str, NumpyArray](), piece.truths
        if isinstance(truths, str):
            found[FAULT] = np.array([truths] * (rows.start == 0), str)
        elif truths and self.scorer:
            truths = truths[rows.start : rows.stop]
            if truths.unseen is not None:
                found[UNSEEN] = truths.unseen[truths.unseen != ""].astype(str)
            if truths.known.any():
                found[OUTPUTS], evaluated = self.scorer.evaluate(piece.source, rows, truths)
                found |= {name: each.numpy() for name, each in evaluated.items()}
        if OUTPUTS not in found:
            found[OUTPUTS] = self._predictor.outputs(piece.source, rows, self._max_new_tokens)
        return {name: each for name, each in found.items() if len(each)}

    def _gather(self, own: dict[str, NumpyArray], flags: Sequence[bool]) -> tuple[dict[str, NumpyArray], list[bool]]:
        group = self._group
        if group.size == 1:
            return own, list(flags)
        np.savez(packed := io.BytesIO(), **own)  # type: ignore[arg-type]
        news = group.gather(torch.tensor([packed.tell(), *flags], device=group.device)).cpu()
        padded = bytearray(packed.getvalue().ljust(int(news[:, 0].max())))
        everyone = group.gather(torch.frombuffer(padded, dtype=torch.uint8).to(group.device)).cpu().numpy()
        blocks = [np.load(io.BytesIO(each[:size])) for each, size in zip(everyone, news[:, 0].tolist(), strict=True)]
        return joined(blocks), news[:, 1:].any(0).tolist()

    def evaluated(self) -> Arrays:
        """For an `Evaluation`, the rows since the last call. It is empty if none of them has a target."""
        found, self._evaluated = joined(self._evaluated), []
        return found

    def write(self, path: Path, outputs: NumpyArray) -> None:
        """`outputs` are all those since the last file. Its name ends in .csv or .parquet."""
        kept = {name: np.concatenate([each[name] for each in self._unwritten]) for name in self._unwritten[0]}
        self._unwritten = []
        columns = beside(kept, self._predictor.columns(outputs))
        if path.suffix == ".csv":
            write_columns(path, columns)
            return
        # DuckDB reads text from arrays of objects. With one thread it keeps the rows' order and gives the same bytes.
        arrays = (
            each.astype(object) if each.dtype.kind == "U" else np.ascontiguousarray(each) for each in columns.values()
        )
        picks = (f"c{number} AS {cells.identifier(name)}" for number, name in enumerate(columns))
        with connect(path.parent, threads=1) as connection:
            connection.register("block", {f"c{number}": each for number, each in enumerate(arrays)})
            connection.execute(f"COPY (SELECT {', '.join(picks)} FROM block) TO {cells.literal(path)} (FORMAT parquet)")
