"""Submits a file of several jobs and sweeps, whole or not at all."""

from collections.abc import Iterator, Mapping

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from paceline.errors import ConflictError
from paceline.spec import WorkloadSpec, chain, parse_new_job
from paceline_control.store.database import Database
from paceline_control.store.models import Job, Json, Sweep, new_id
from paceline_control.store.prepared import Transactions
from paceline_control.store.queue.jobs import Jobs, request_hash
from paceline_control.store.queue.sweeps import CheckedSweep, Sweeps

Members = dict[str, Job | Sweep]
"""By their names in the file, each after its parents."""


class _RehearsedError(Exception):
    """Rolls back a transaction that was only tried."""

    def __init__(self, members: Members) -> None:
        self.members = members


class Chains:
    def __init__(self, database: Database, jobs: Jobs, sweeps: Sweeps) -> None:
        self._database, self._jobs, self._sweeps = database, jobs, sweeps

    def dry_run(self, owner: str, document: Json) -> Members:
        """As they would be stored."""
        try:
            return self._submit(owner, document, None, is_kept=False)
        except _RehearsedError as rehearsed:
            return rehearsed.members

    def submit(self, owner: str, document: Json, idempotency_key: str | None = None) -> Members:
        try:
            return self._submit(owner, document, idempotency_key)
        except IntegrityError:  # the same key, sent twice at once
            return self._submit(owner, document, idempotency_key)

    def _submit(self, owner: str, document: Json, key: str | None, is_kept: bool = True) -> Members:
        specs, request = chain.members(document), request_hash(document)
        ids = {name: new_id("sweep" if "sweep" in spec else "job") for name, spec in specs.items()}
        specs = chain.linked(specs, ids)
        keys = {name: f"{key}\n{number}" for number, name in enumerate(specs)} if key else {}
        if earlier := self._earlier(owner, keys, request):
            return earlier
        transactions = Transactions(self._database)
        checked = dict(self._each_checked(transactions, owner, specs, ids))

        def add(session: Session) -> Members:
            members: Members = {}
            for name, each in checked.items():
                columns = {"id": ids[name], "idempotency_key": keys.get(name), "request_sha256": request}
                with chain.blaming(name, ids):
                    if isinstance(each, CheckedSweep):
                        members[name] = self._sweeps.add(session, owner, each, **columns)
                    else:
                        members[name] = self._jobs.add(session, owner, each, specs[name], **columns)
            if not is_kept:
                session.flush()
                session.expunge_all()
                raise _RehearsedError(members)
            return members

        return transactions.write(add)

    def _each_checked(
        self, transactions: Transactions, owner: str, specs: Mapping[str, Json], ids: dict[str, str]
    ) -> Iterator[tuple[str, CheckedSweep | WorkloadSpec]]:
        for name, spec in specs.items():
            with chain.blaming(name, ids):
                if "sweep" in spec:
                    yield name, self._sweeps.checked(owner, spec, ids.values())
                else:  # so that the one transaction finds all that is slow done
                    self._jobs.rehearse(transactions, owner, parsed := parse_new_job(spec), ids.values())
                    yield name, parsed

    def _earlier(self, owner: str, keys: Mapping[str, str], request: str) -> Members:
        with self._database.read() as session:
            jobs = session.scalars(select(Job).where(Job.owner == owner, Job.idempotency_key.in_(keys.values())))
            sweeps = session.scalars(
                select(Sweep).where(Sweep.owner == owner, Sweep.idempotency_key.in_(keys.values()))
            )
            found: list[Job | Sweep] = [*jobs, *sweeps]
        if other := next((each for each in found if each.request_sha256 != request), None):
            raise ConflictError(f"this Idempotency-Key was used for another file of jobs, which has {other.id}")
        by_key = {each.idempotency_key: each for each in found}
        return {name: by_key[key] for name, key in keys.items() if key in by_key}
