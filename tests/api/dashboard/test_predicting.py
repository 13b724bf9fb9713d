"""From a dataset to the form that suits it, and from a model to its predictions and its pictures."""

import csv
import json
import re

import yaml
from playwright.sync_api import expect

from tests.api.dashboard.pages import MARKUP, confirm, press, saved, start_job
from tests.harness.results import succeed, train
from tests.trainers.jobs import zipped

CITIES = ["東京", "大阪", *(f"city {at}" for at in range(28))]


def written_spec(page):
    expect(editor := page.get_by_label("Spec, as YAML")).to_have_value(re.compile("^# "))
    return yaml.safe_load(editor.input_value())


def test_a_private_model_predicts_for_shared_rows_and_its_page_has_the_scores_and_the_csv(tab, page, client, tmp_path):
    rows = [(f"={at}+1" if at else MARKUP, at % 30, CITIES[at % 30]) for at in range(300)]
    files = {"cities": [("note", "x", "label"), *rows], "other": [("y", "label"), (1, "a")]}
    client.create_project(project := f"of-{client.me()['name']}")
    for name, table in files.items():
        with (tmp_path / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(table)
        client.upload(tmp_path / f"{name}.csv", project=project)
    trainer = {"kind": "supervised", "network": {"name": "mlp", "hidden": [8]}}
    model = train(client, {"trainer": trainer, "data": {"train": "cities", "features": ["x"]}, "epochs": 1})
    page.set_viewport_size({"width": 390, "height": 740})

    with page.expect_response(re.compile(r"val-confusion\.svg")):
        tab.visit(f"jobs/{model['id']}/pictures")
    assert client.artifact(model["id"], "val-confusion.svg").decode().count(">東京</text>") == 2
    expect(page.get_by_alt_text("val-confusion, at step")).to_be_visible()
    press(page, "Enlarge val-confusion")
    assert page.get_by_role("dialog").get_by_role("img").bounding_box()["width"] > 900
    confirm(page, "Close")

    tab.refusals, dialog = {422}, page.get_by_role("dialog")
    press(page, "Predict")
    page.get_by_label("Dataset").select_option(label="other, version 1")
    press(dialog, "Continue")
    expect(dialog.get_by_role("alert")).to_contain_text("other lacks 1 of the model's 1 columns: x")
    page.get_by_label("Dataset").select_option(label="cities, version 1")
    dialog.get_by_label("note").check()
    dialog.get_by_label("Find a column").fill("lab")
    dialog.get_by_label("label").check()
    confirm(page, "Continue")
    job = succeed(client, start_job(page))
    assert (job["project"], job["spec"]["predict"]["keep"]) == (None, ["note", "label"])

    shown = page.get_by_role("table", name="Predictions")
    expect(shown.get_by_role("row").nth(1)).to_contain_text(f"{MARKUP}東京")
    expect(shown.get_by_role("row")).to_have_count(51)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    with saved(page, page.get_by_role("button", name="Download CSV")).open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert [each["note"] for each in table] == [MARKUP, *(f"'{note}" for note, *_ in rows[1:])]
    scores = page.get_by_role("region", name="Scores")
    expect(scores).to_contain_text("300 rows scored.")
    right = sum(each["label"] == each["prediction"] for each in table)
    expect(scores.locator("dl > div").first).to_have_text(re.compile(rf"test/accuracy.*{right / 300:.4g}$"))


def test_train_asks_what_a_dataset_leaves_open_and_nothing_else(tab, page, client, tmp_path):
    images = {"a.png": b"", "b.png": b"", "metadata.csv": "file_name,breed,age\na.png,pug,1\nb.png,lab,2\n"}
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    files = {
        "pets.zip": zipped(images),
        "chats.jsonl": json.dumps({"id": 1, "messages": chat}).encode(),
        "pairs.jsonl": json.dumps({"prompt": "Hi", "completion": "Hello"}).encode(),
        "prose.txt": b"It was late, and dark.\nWe left, at last.\n",
        "sums.jsonl": json.dumps({"id": 1, "question": "1 + 1", "answer": "2"}).encode(),
        "mail.csv": b"body,team\nMy card is lost,cards\n",
    }
    ids = {}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        ids[name] = client.upload(tmp_path / name, name)["id"]

    def train_on(name, learning=None, target=None):
        tab.visit("datasets")
        page.get_by_role("row").filter(has_text=ids[name]).get_by_text("Train on it").click()
        if learning:
            page.get_by_label("The model learns to").select_option(learning)
            page.get_by_label("Column of the texts").select_option("body")
        if target:
            page.get_by_role("radio", name=target).check()
        if target or name == "sums.jsonl":
            confirm(page, "Continue")
        spec = written_spec(page)
        expect(page.locator("pre")).to_contain_text(ids[name])  # the service takes it
        assert spec["data"].pop("train") == ids[name]
        return spec["trainer"]["kind"], "network" in spec["trainer"], spec["data"]

    assert train_on("pets.zip", target="breed") == ("supervised", False, {"target": "breed"})
    for name in ("chats.jsonl", "pairs.jsonl", "prose.txt"):
        assert train_on(name) == ("language_model", True, {})
    assert train_on("sums.jsonl") == ("language_model", True, {"text": "question", "target": "answer"})
    assert train_on("mail.csv", "read", "team") == ("supervised", True, {"text": "body", "target": "team"})
