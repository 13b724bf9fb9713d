"""Jobs with an image, against the store."""

import pytest

from paceline.spec import SpecError
from tests.control.scheduler.test_pools import site  # noqa: F401

FIRST, SECOND = (f"sha256:{digit * 64}" for digit in "12")


def test_a_job_with_an_image_waits_for_a_worker_that_runs_one_and_no_pool_starts_others_in_vain(site):  # noqa: F811
    job_id = site.script(image="team/a:1")
    assert site.orders() == (1, [])
    site.join("1")
    assert (site.orders(), site.assignments) == ((0, []), [])
    assert "the means to run an image (`paceline doctor`" in site.jobs.get(job_id).reason
    site.join("2", runs_images=True)
    assert site.start()
    assert site.jobs.get(job_id).workers == ["2"]


def test_the_first_worker_to_name_a_digest_names_it_for_all(site):  # noqa: F811
    for pilot in "12":
        site.join(pilot, runs_images=True)
    job_id = site.script(image="team/a:1", resources={"devices": 4})
    first, second = site.start()
    assert [first.pin_image(FIRST), second.pin_image(SECOND), site.jobs.get(job_id).image_digest] == [FIRST] * 3


def test_a_bare_word_that_is_no_dataset_is_an_official_image_unless_it_looks_like_a_file(site):  # noqa: F811
    assert site.jobs.get(site.script(image="ubuntu")).spec["image"] == "ubuntu:latest"
    with pytest.raises(SpecError, match='image: no dataset "env'):
        site.script(image="env.sif")
    with pytest.raises(SpecError, match="image_secret: set it with `paceline secrets set LOGIN`"):
        site.script(image="team/a:1", image_secret="LOGIN")
