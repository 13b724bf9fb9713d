"""Turns a figure's data into the bytes of an artifact."""

from paceline.formats.figures import Completions, Figure


def render(file: str, step: int, figure: Figure) -> bytes:
    """One of the artifacts in `files_of`."""
    stem, _, suffix = file.rpartition(".")
    if suffix == "txt" and isinstance(figure, Completions):
        return figure.as_text().encode()
    if suffix not in ("png", "svg"):
        return figure.model_dump_json().encode()
    from paceline.formats.artifacts.plots import draw  # matplotlib takes half a second to import

    return draw(figure, f"{stem}, at step {step:,}" if step else stem, suffix)
