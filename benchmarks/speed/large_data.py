"""From POST to the first step, and the rank's peak memory by then, for large tables and zips of images."""

import tempfile
from datetime import datetime
from pathlib import Path

import duckdb

from benchmarks.quality.fashion_images import write_pngs
from benchmarks.setting import embedded, fashion, memory
from tests.harness.scripts import Script
from tests.harness.services import HOOKS


def write_table(path, rows):
    """50 columns: 44 of numbers, of which one has gaps; 4 of categories; a date; and the target."""
    columns = [f"round(random() * 1000, 3) AS number_{n}" for n in range(43)]
    columns += ["CASE WHEN random() > 0.1 THEN round(random(), 4) END AS gappy"]
    columns += [f"'kind ' || floor(random() * {10 * n})::INT AS category_{n}" for n in range(1, 5)]
    columns += ["DATE '2020-01-01' + floor(random() * 2000)::INT AS day", "(random() > 0.5)::INT AS label"]
    with duckdb.connect() as database:
        database.execute("SET enable_progress_bar = false")
        database.execute(f"COPY (SELECT {', '.join(columns)} FROM range({rows})) TO '{path}'")
    return path


def ready(client, dataset, folder):
    script = Script(folder, action="hold", at=0)
    job = client.submit({"name": script.name, "trainer": "supervised", "data": dataset})
    megabytes = memory(script.await_hold(600), "VmHWM")
    client.wait(client.cancel(job["id"])["id"])
    began, started = map(datetime.fromisoformat, (job["created_at"], client.attempts(job["id"])[0]["started_at"]))
    return (started - began).total_seconds(), megabytes


def measure(client, label, paths, folder):
    seconds = []
    for count, path in paths.items():
        dataset = client.upload(path)
        (first, megabytes), (second, _) = (ready(client, dataset["id"], folder) for _ in range(2))
        size = f"{count:,} {label}, {dataset['size'] / 1e6:,.0f} MB"
        print(f"{size}: ready in {first:.1f} s and {megabytes:,.0f} MB; a second job in {second:.1f} s", flush=True)
        seconds.append(first)
    print(f"ten times the {label} take {seconds[1] / seconds[0]:.1f} times as long")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, embedded(PYTHONPATH=HOOKS) as service:
        tables = {rows: write_table(Path(folder, f"{rows}.csv"), rows) for rows in (100_000, 1_000_000)}
        measure(service.client, "rows", tables, folder)
        images, labels = fashion("train")
        zips = {n: write_pngs(Path(folder, f"{n}.zip"), images[:n], labels[:n]) for n in (6000, 60_000)}
        measure(service.client, "images", zips, folder)
