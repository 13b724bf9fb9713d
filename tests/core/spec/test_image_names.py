"""What the text of `image` is taken to mean."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.errors import NotFoundError
from paceline.formats.files.local import LocalSpec
from paceline.spec import SpecError, parse_job
from paceline.spec.image import Reference

DIGEST = f"sha256:{'a' * 64}"


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("python:3.12-slim", "docker.io/library/python:3.12-slim"),
        ("docker://ubuntu", "docker.io/library/ubuntu:latest"),
        (" vllm/vllm-openai ", "docker.io/vllm/vllm-openai:latest"),
        ("index.docker.io/debian:12", "docker.io/library/debian:12"),
        ("Registry.Example/a/b_c/d:V1.0", "registry.example/a/b_c/d:V1.0"),
        ("localhost/a", "localhost/a:latest"),
        ("cache:5000/a", "cache:5000/a:latest"),
        ("cache:5000", "docker.io/library/cache:5000"),
        (f"registry.example/a:1@{DIGEST}", f"registry.example/a@{DIGEST}"),
    ],
)
def test_a_reference_has_dockers_defaults_and_is_no_upload(text, meant):
    spec = parse_job({"command": "true", "image": text})
    assert (str(Reference.parse(spec.image)), spec.uploads()) == (meant, {})


@pytest.mark.parametrize(
    "text",
    [
        "Team/Model:1",
        "oci:/etc/image",
        "dir:/",
        "docker-daemon:a:1",
        "https://a.example/b",
        "a/../b",
        "a@sha256:12",
        "-x/y",
    ],
)
def test_no_other_transport_or_path_passes_for_a_reference(text):
    with pytest.raises(SpecError, match="image: must be a reference"):
        parse_job({"command": "true", "image": text})


@given(st.lists(st.sampled_from(["a", "b1", ".", "/", ":", "5", "-", "_", f"@{DIGEST}", " ", "\n"]), max_size=9))
def test_a_reference_means_the_same_when_it_is_written_out(pieces):
    if reference := Reference.parse("".join(pieces)):
        assert str(Reference.parse(str(reference))) == str(reference)
        assert len(str(reference).split()) == 1


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"image": "a:1", "packages": ["b"]}, "packages"),
        ({"image_secret": "A"}, "image_secret"),
        ({"image": "a.sif", "image_secret": "A"}, "image_secret"),
    ],
)
def test_fields_that_would_do_nothing_are_refused(fields, field):
    with pytest.raises(SpecError) as caught:
        parse_job({"command": "true"} | fields)
    assert list(caught.value.problems) == [field]


def test_only_a_file_is_uploaded_and_a_folder_does_not_hide_a_registrys_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vllm/vllm").mkdir(parents=True)
    (tmp_path / "vllm/My Env:1.sif").touch()

    def uploaded(image):
        (local := LocalSpec({"command": "true", "image": image})).check()
        return [path.name for path in local.paths.get("image", [])]

    assert (uploaded("vllm/My Env:1.sif"), uploaded("vllm/vllm"), uploaded("vllm")) == (["My Env:1.sif"], [], [])
    with pytest.raises(SpecError, match="is not a file"):
        uploaded("./vllm")
    with pytest.raises(NotFoundError, match="no file at vllm/other"):
        uploaded("vllm/other.sif")
