"""A job with an image, on its page."""

from playwright.sync_api import expect

from tests.harness import images
from tests.harness.images import DockerRegistry, Gate, MadeImage


def test_a_jobs_page_shows_its_image_its_digest_and_the_pull(page, tab, client, tmp_path):
    images.require_tools()
    with DockerRegistry(tmp_path / "registry") as registry, Gate(registry) as gate:
        digest = registry.push("team/train:7", MadeImage(images.system("sh")))[1]
        job_id = client.submit({"image": f"{gate.address}/team/train:7", "command": "ls /"})["id"]
        tab.visit(f"jobs/{job_id}")
        expect(page.get_by_label("Command")).to_have_text(
            f"ls / # in the image {gate.address}/team/train:7 # at {digest}"
        )
        expect(page.get_by_text("Downloading")).to_contain_text("MB")
        gate.opened.set()
        expect(page.get_by_role("status").filter(has_text="succeeded")).to_be_visible()
