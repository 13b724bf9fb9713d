"""Turns a figure's data into the bytes of an artifact."""

from paceline.formats.figures import Figure


def render(file: str, step: int, figure: Figure) -> bytes:
    """One of the artifacts in `files_of`."""
    stem, _, suffix = file.rpartition(".")
    if suffix == "json":
        return figure.model_dump_json().encode()
    from paceline.formats.plots import draw  # matplotlib takes half a second to import

    return draw(figure, f"{stem}, at step {step:,}" if step else stem)
