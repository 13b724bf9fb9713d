"""The scores, steps and epochs that the dashboard gives are the true ones."""

import re

from playwright.sync_api import expect

from tests.api.dashboard.pages import TOO_LARGE, chart, expect_curve, open_view, press, stat
from tests.e2e.commands import python, run
from tests.e2e.specs import WINE
from tests.harness.results import succeed, train
from tests.harness.services import paceline

NONE = "\N{EN DASH}"


def cells(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("rowheader").filter(has_text=name)).locator("td")


def overfitting(loss, accuracy):
    """Its loss is lowest at step 20 and its accuracy highest at step 30, but it saves only at its end."""
    return python(f"""
        for step, loss, accuracy in [(10, 1, 0.5), (20, 0.4, 0.8), (30, 0.5, 0.9), (40, 0.7, 0.6)]:
            job.report({{{loss!r}: loss, {accuracy!r}: accuracy, "epoch": step / 10, "val/odd": step}}, step=step)
        (out / "model.pt").write_text("weights")
    """)


def test_a_scripts_best_is_the_best_that_it_reported_and_all_its_charts_zoom_as_one(tab, page, client):
    ids = [client.submit(overfitting(*names))["id"] for names in [("val/loss", "val/accuracy"), ("eval_loss", "f1")]]
    ours, theirs = (succeed(client, each)["id"] for each in ids)
    expect(page.get_by_role("row").filter(has_text=ours)).to_contain_text("0.7val/loss ↓best checkpoint")
    expect(page.get_by_role("row").filter(has_text=theirs)).to_contain_text("0.7eval_loss ↓latest")

    tab.visit(f"compare?jobs={ours},{theirs}")
    expect(cells(page, "val/loss")).to_have_text(["0.4at step 20best checkpoint 0.7", NONE])
    expect(cells(page, "f1")).to_have_text([NONE, "0.9at step 30"])
    expect(cells(page, "val/odd")).to_have_text(["40latest"] * 2)

    tab.visit(f"jobs/{theirs}")
    expect(stat(page, "Best score")).to_have_text("0.4eval_loss ↓, at step 20latest 0.7")
    resets = page.get_by_role("button", name="Reset zoom")
    for reset in (lambda: press(chart(page, "f1"), "Reset zoom"), chart(page, "f1").locator(".u-over").dblclick):
        plot = chart(page, "eval_loss").locator(".u-over")
        plot.drag_to(plot, source_position={"x": 40, "y": 40}, target_position={"x": 200, "y": 40})
        expect(resets).to_have_count(4)
        reset()
        expect(resets).to_have_count(0)
    assert "steps" not in page.url

    page.get_by_label("Smoothing").fill("10")  # a weight of 0.9
    mean = (0.5 * 0.9**3 + 0.8 * 0.9**2 + 0.9 * 0.9 + 0.6) / (0.9**3 + 0.9**2 + 0.9 + 1)
    expect(chart(page, "f1").locator(".legend button")).to_have_text(f"f10.6smoothed {mean:.4g}")


def test_a_live_score_stays_with_one_metric_when_another_is_reported(tab, page, client, tmp_path):
    source = f"""
        job.report({{"val/accuracy": 0.75}}, step=1)
        while not os.path.exists({str(tmp_path / "go")!r}):
            time.sleep(0.05)
        job.report({{"train/loss": 3}}, step=2)
        time.sleep(600)
    """
    job_id = client.submit(python(source))["id"]
    with page.expect_response(re.compile("/stream")):
        tab.visit(f"jobs/{job_id}")
    expect_curve(page, "accuracy", "up to step 1")
    (tmp_path / "go").touch()
    expect_curve(page, "loss", "up to step 2")
    assert stat(page, "score").text_content() == "0.75val/accuracy\xa0↑, at step 1"
    client.cancel(job_id)


def test_tables_of_many_classes_show_their_accuracy_their_differences_and_a_part_of_an_epoch(
    site, tab, page, client, tmp_path
):
    ids, table = [], tmp_path / "plants.csv"
    for rows, more in [(300, {}), (330, {"optimizer": {"name": "SGD"}})]:
        table.write_text("x,y\n" + "".join(f"{n % 30}.{n},c{n % 30}\n" for n in range(rows)))
        spec = {"trainer": "supervised", "data": client.upload(table)["id"], "epochs": 2.5, "early_stopping": False}
        ids.append(client.submit(spec | more)["id"])
    adamw, sgd = (succeed(client, each) for each in ids)
    assert adamw["spec"]["best"]["metric"] == "val/brier"
    accuracy = f"{adamw['best_metrics']['val/accuracy']:.4g}val/accuracy ↑"
    expect(page.get_by_role("row").filter(has_text=adamw["id"])).to_contain_text(f"epoch 2.5 of 2.5{NONE}{accuracy}")

    tab.visit(f"jobs/{adamw['id']}")
    expect(stat(page, "Best score")).to_contain_text(accuracy)
    expect(stat(page, "Progress")).to_contain_text("Epoch 2.5 of 2.5")
    expect(stat(page, "Training time")).to_contain_text("in 2.5 epochs")
    expect_curve(page, "loss", r"up to epoch 2\.5\.")
    expect(open_view(page, "Checkpoints").locator("[data-title=Epoch]").first).to_have_text("2.5")
    assert "epoch 2.5/2.5" in paceline("status", adamw["id"], environment=site.environment).stdout

    tab.visit(f"compare?jobs={adamw['id']},{sgd['id']}")
    expect(cells(page, "optimizer.lr")).to_have_text(["0.003", "0.05"])
    versions = [f"plants, version {n}{job['spec']['data']['train']}" for n, job in enumerate((adamw, sgd), 1)]
    expect(cells(page, "data.train")).to_have_text(versions)


def test_a_rate_that_is_yet_to_be_decided_is_listed_for_another_optimizer(tab, page, client):
    done = train(client, WINE)
    adamw, sgd = (client.submit(TOO_LARGE | {"optimizer": {"name": name}})["id"] for name in ("AdamW", "SGD"))
    for other, rate in [(done["id"], str(done["spec"]["optimizer"]["lr"])), (adamw, "not decided yet")]:
        tab.visit(f"compare?jobs={other},{sgd}")
        expect(cells(page, "optimizer.lr")).to_have_text([rate, "not decided yet"])


def test_a_job_that_diverges_stands_at_the_step_that_its_error_names(tab, page, client):
    job = run(client, WINE | {"epochs": 9, "batch_size": 8, "max_skips": 7, "optimizer": {"name": "SGD", "lr": 1e30}})
    step = re.search(r"at step (\d+)", job["error"]["message"])[1]
    tab.visit(f"jobs/{job['id']}")
    expect(stat(page, "Progress")).to_contain_text(f"step {step} of {job['progress']['total_steps']}")


def test_a_checkpoint_of_many_files_is_a_tree_that_can_be_searched(tab, page, client):
    source = """
        (out / "logs").mkdir()
        for number in range(125):
            (out / "logs" / f"{number:03}.txt").write_text(str(number))
            (out / f"image-{number:03}.png").write_text(str(number))
        (out / "model.pt").write_text("weights")
    """
    tab.visit(f"jobs/{train(client, python(source))['id']}/checkpoints")
    files = page.get_by_role("table", name="Files")
    expect(files.get_by_text("model.pt")).to_be_visible()
    press(files, "Show more of the 77 others")
    expect(files.get_by_text("image-")).to_have_count(125)
    press(files, "logs/")
    expect(files.get_by_text(".txt")).to_have_count(50)
    page.get_by_label("Search the files").fill("LOGS/007")
    with page.expect_download() as download:
        press(files, "Get")
    assert download.value.path().read_text() == "7"
