"""The system curves of a job and of a worker."""

from dataclasses import replace

from playwright.sync_api import expect

from paceline.plane.interface import Ticket, WorkerInfo
from paceline.plane.records import SystemSample, TrackerRun
from paceline.plane.remote import RemotePlane, connect
from paceline.settings import Settings
from paceline.states import Outcome
from tests.api.dashboard.pages import MARKUP, expect_heading
from tests.harness.processes import until

RUN = "https://wandb.example/team/vision/runs/1"


def sample(age, percent):
    values = {"cpu": 3.5, "memory_bytes": 12e9, "disk_bytes": 2e9, "disk_total_bytes": 8e9}
    values |= {"gpu/0/utilization": percent, "gpu/0/memory_bytes": 61e9, "gpu/0/watts": 350}
    return SystemSample(age=age, seconds=0.01, values=values)


def chart(page, title):
    return page.get_by_role("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def test_a_job_on_two_workers_has_each_ones_curves_and_its_link_and_a_worker_has_its_own(site, client, tab, page):
    token = site.client.create_worker_token("gpus")["token"]
    first = WorkerInfo("worker-a", f"a/{MARKUP}", "cuda", 1, "H100", 1, 0.01, address="127.0.0.1")
    infos = [first, replace(first, id="worker-b", name="b")]
    planes = [RemotePlane(connect(Settings(url=site.url, worker_token=token))) for _ in infos]

    def beat():
        return [plane.heartbeat(info, False, sample(0, 55)) for plane, info in zip(planes, infos, strict=True)]

    try:
        job_id = client.submit({"command": "true", "resources": {"devices": 2, "accelerator": "cuda"}})["id"]
        until(lambda: all(beat()))
        tickets = [Ticket.new(info.id, job_id, 1) for info in infos]
        for plane, ticket, percent in zip(planes, tickets, (97, 12), strict=True):
            plane.claim(ticket)
            plane.report(ticket, 1, [sample(0, 1), sample(0.01, percent), TrackerRun(tracker="wandb", url=RUN)])
        for plane, ticket in zip(planes, tickets, strict=True):
            plane.end(ticket, Outcome.FINISHED, None, None)

        tab.visit(f"jobs/{job_id}/system")
        expect(page.get_by_role("link", name="W&B run at wandb.example")).to_have_attribute("href", RUN)
        for title, value in {"GPU use": "97%", "GPU memory": "61 GB", "GPU power": "350 W", "Memory": "12 GB"}.items():
            expect(chart(page, title).locator(".legend b")).to_have_text(value)
        page.get_by_label("Worker").select_option("b")
        expect(chart(page, "GPU use").locator(".legend b")).to_have_text("12%")

        beat()
        tab.visit("workers")
        card = page.get_by_role("region", name=first.name)
        expect(card).to_contain_text("3.5 cores and 12 GB of memory in use · disk 2 GB of 8 GB")
        expect(card.get_by_role("listitem")).to_contain_text("55% · 61 GB · 350 W")
        card.get_by_role("link", name="Curves").click()
        expect_heading(page, first.name)
        expect(chart(page, "Cores").locator(".legend b")).to_have_text("3.5")
    finally:
        site.client.revoke_worker_token("gpus")
