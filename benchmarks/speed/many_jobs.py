"""Listing and status with 100,000 jobs stored, against 1,000. Neither may take more than 1.5 times as long."""

import statistics
import sys
import time
from contextlib import ExitStack, contextmanager

from sqlalchemy import insert, select

from benchmarks.setting import spread
from paceline_control.store.database import Database
from paceline_control.store.models import Job
from tests.e2e.specs import WINE
from tests.harness.compose import Compose
from tests.harness.services import Cluster, http_client

FEW, MANY = 1_000, 100_000
TURNS = 15
TARGET = 1.5

COMMON = {"state": "succeeded", "kind": "supervised", "name": "sweep"}
RARE = {"state": "failed", "kind": "vae", "name": "trial"}
FILTERS = [
    {},
    {"cursor": 500},
    *({key: values[key]} for values in (COMMON, RARE) for key in values),
    COMMON,
    RARE,
    *(COMMON | {key: RARE[key]} for key in RARE),
    {"kind": "supervised", "state": "failed"},
    {"name": "sweep", "state": "failed"},
    {"name": "sweep", "kind": "vae"},
    {"name": "trial", "kind": "supervised"},
    {"state": "running"},
    {"owner": "ada"},
    {"owner": "bob"},
    {"owner": "bob", "state": "succeeded"},
]


def columns(number):
    """Only the oldest jobs are bob's or have a rare value, so a list that scans from the newest reads them all."""
    bits = number if number < FEW else 0
    row = {key: (RARE if bits >> at & 1 else COMMON)[key] for at, key in enumerate(COMMON)}
    return row | {"id": f"job-{number:012x}", "owner": "bob" if bits & 8 else "ada"}


@contextmanager
def filled(compose, backend, count):
    """An API with `count` copies of a posted job. Gives a client for the administrator, and one for a user."""
    (folder := compose.folder / f"{backend}-{count}").mkdir()
    settings = {"PACELINE_DATABASE_URL": f"sqlite:///{folder}/paceline.db"} if backend == "SQLite" else {}
    with Cluster(compose, folder, **settings) as service, ExitStack() as stack:
        client = service.add_api().client
        tokens = {"administrator": service.token, "user": client.create_user("ada")["token"]}
        client.create_user("bob")
        client.cancel(client.submit(WINE)["id"])
        database = Database(service.settings["PACELINE_DATABASE_URL"])
        with database.read() as session:
            posted = dict(session.execute(select(Job.__table__)).one()._mapping) | {"idempotency_key": None}
        del posted["number"]
        for first in range(0, count, FEW):
            with database.write() as session:
                session.execute(insert(Job), [posted | columns(number) for number in range(first, first + FEW)])
        if backend == "PostgreSQL":  # as autovacuum would, within a minute
            with database.engine.begin() as connection:
                connection.exec_driver_sql("ANALYZE jobs")
        database.engine.dispose()
        yield {who: stack.enter_context(http_client(client.url, token)) for who, token in tokens.items()}


def timed(http, path, query):
    began = time.perf_counter()
    answer = http.get(path, params=query).raise_for_status()
    return time.perf_counter() - began, len(answer.json().get("items", ()))


def ratio(few, many, path, query):
    ratios = []
    for turn in range(TURNS):
        sides = {http: timed(http, path, query) for http in ((few, many) if turn % 2 else (many, few))}
        assert sides[few][1] == sides[many][1], f"{query} gives pages of different lengths"
        ratios.append(sides[many][0] / sides[few][0])
    return statistics.median(ratios)


def compare(label, few, many):
    status = ratio(few, many, f"/v1/jobs/{columns(0)['id']}", {})
    lists = [(ratio(few, many, "/v1/jobs", query | {"limit": 20}), query) for query in FILTERS]
    worst, query = max(lists, key=lambda each: each[0])
    print(f"{label}: status {status:.2f}; lists, by filter: {spread([each for each, _ in lists])}; slowest {query}")
    return max(status, worst)


def main():
    ratios = []
    with Compose() as compose:
        for backend in ("SQLite", "PostgreSQL"):
            with filled(compose, backend, FEW) as few, filled(compose, backend, MANY) as many:
                ratios += [compare(f"{backend}, {who}", few[who], many[who]) for who in few]
    print(f"{MANY:,} jobs against {FEW:,}, the largest median ratio: {max(ratios):.2f}")
    return max(ratios) > TARGET


if __name__ == "__main__":
    sys.exit(main())
