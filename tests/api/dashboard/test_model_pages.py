"""Named models, a job's graph, and sharing a job with what it was made from."""

import tarfile

from playwright.sync_api import expect

from paceline import Client
from tests.api.dashboard.pages import MARKUP, confirm, expect_heading, fill_in, open_view, press, saved
from tests.e2e.commands import folder_of
from tests.harness.results import train

WRITING = {"command": 'echo 1 > "$PACELINE_OUTPUT/model"'}


def test_a_job_becomes_a_version_whose_alias_moves_and_which_keeps_its_job(tab, page, client, user):
    first, second = (train(client, WRITING | {"name": name})["id"] for name in ("first", MARKUP))
    name = f"modèle-of-{user['name']}"
    tab.visit(f"jobs/{first}")
    press(page, "Add to a model")
    fill_in(page, "Add the version", Model=name, Note=MARKUP)
    expect_heading(page, name)
    press(page, "Add a version")
    page.get_by_role("dialog").get_by_label("Job").select_option(second)
    confirm(page, "Add the version")
    rows = [page.get_by_role("table", name="Versions").get_by_role("row", name=f"Version {each}") for each in (1, 2)]
    for row in rows:
        press(row, "Set an alias")
        fill_in(page, "Set it", Alias="production")
        expect(row).to_contain_text("production")
    expect(rows[0]).to_contain_text(MARKUP)
    expect(rows[0]).not_to_contain_text("production")
    expect(page.get_by_role("table", name="History").locator("[data-title=To]")).to_have_text(
        ["version 2", "version 1"]
    )
    assert client.version(name, "production")["job"] == second

    tab.refusals.add(409)
    rows[0].get_by_role("link", name="first").click()
    expect(page.get_by_role("list", name="Made from it")).to_contain_text(f"{name}, version 1")
    press(page, "Delete")
    press(page.get_by_role("dialog"), "Delete")
    expect(page.get_by_role("dialog")).to_contain_text(f'Version 1 of the model "{name}" was made from {first}')
    press(page, "Keep it")

    page.get_by_role("link", name="Models").click()
    expect(page.get_by_role("row", name=name)).to_contain_text("production → 2")
    page.get_by_role("link", name=name).click()
    press(page, "Remove the alias production")
    confirm(page, "Remove")
    press(rows[0], "Delete")
    confirm(page, "Delete")
    expect(rows[0]).to_have_count(0)
    assert [(each["version"], each["aliases"]) for each in client.versions(name)] == [(2, [])]


def test_a_jobs_graph_leads_to_its_relatives_and_sharing_it_offers_its_data_and_code(
    site, tab, page, client, user, tmp_path
):
    (data := tmp_path / "rows.csv").write_text("x,y\n1,2\n")
    spec = WRITING | {"name": "prepare", "code": folder_of({"run.sh": "true"}, tmp_path), "inputs": {"raw": data}}
    parent = train(client, spec)["id"]
    train(client, WRITING | {"name": MARKUP, "inputs": {"prepared": parent}})
    colleague = site.client.create_user(f"colleague of {user['name']}")
    client.add_member(project := client.create_project(user["name"])["name"], colleague["name"])

    page.set_viewport_size({"width": 360, "height": 700})
    tab.visit(f"jobs/{parent}")
    open_view(page, "Lineage").get_by_role("link", name=MARKUP).click()
    expect_heading(page, MARKUP)
    page.get_by_role("list", name="Made from", exact=True).get_by_role("link", name="prepare").click()
    raw = page.get_by_role("listitem").filter(has_text="inputs.raw")
    with tarfile.open(saved(page, raw.get_by_role("button", name="Download"))) as tar:
        assert tar.extractfile("rows.csv").read() == data.read_bytes()
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    press(page, "Edit")
    page.get_by_role("dialog").get_by_role("combobox").select_option(project)
    expect(page.get_by_label("Also share what it was made from")).to_be_checked()
    expect(page.get_by_role("dialog").get_by_role("listitem").locator("small")).to_have_text(["dataset", "code"])
    confirm(page, "Save")
    with Client(site.url, colleague["token"]) as other:
        assert [each["id"] for each in other.jobs()] == [parent]
        assert other.dry_run(other.given_spec(parent))["code"] == client.job(parent)["spec"]["code"]
