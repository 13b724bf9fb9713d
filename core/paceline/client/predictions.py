"""The part of the client that is for the rows of prediction jobs."""

import os
from pathlib import Path

from paceline.client.transport import Json, Transport, route
from paceline.formats.files.replacing import staged


class PredictedRows:
    _api: Transport

    def predictions(self, job_id: str, limit: int | None = None) -> Json:
        """A prediction job's first `rows` as text, with their `columns`, and the `row_count` so far."""
        return dict(self._api.get(route("jobs", job_id, "predictions"), limit=limit))

    def download_predictions(self, job_id: str, path: str | os.PathLike[str], force: bool = False) -> None:
        """Write all its rows as one CSV file. Without `force`, that replaces only what Paceline wrote."""
        path = Path(path)
        with staged(path.parent, force) as draft, (draft / path.name).open("wb") as file:
            file.writelines(self._api.blocks(route("jobs", job_id, "predictions.csv")))
