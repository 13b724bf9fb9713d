"""Shows points of a model's space: images in a grid, and other rows as dots."""

import base64
import io
from collections.abc import Mapping, Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from paceline.formats.figures import Grid, Scatter
from paceline_trainers.families.generative.spaces import Space

COLUMNS = 10
MAX_GRID = (720, 720)
MAX_DOTS = 500
COMPONENTS = ("first component", "second component")


def tiled(images: Tensor, columns: int) -> Image.Image:
    """`images` is (rows, channels, height, width), in [-1, 1]. A grey line runs between them."""
    images = images[:, :3] if images.shape[1] >= 3 else images[:, :1]
    cells = functional.pad(images.float().cpu().nan_to_num().clamp(-1, 1), (0, 1, 0, 1))
    cells = torch.cat([cells, cells.new_zeros(-len(cells) % columns, *cells.shape[1:])])
    sheet = cells.unflatten(0, (-1, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)[:-1, :-1]
    return Image.fromarray(((sheet + 1) * 127.5).round().byte().squeeze(2).numpy())


def as_text(image: Image.Image, most: tuple[int, int]) -> str:
    """A PNG of at most this size, in base64."""
    image.thumbnail(most)
    image.save(png := io.BytesIO(), "PNG")
    return base64.b64encode(png.getvalue()).decode()


def grid(images: Tensor, captions: list[str], columns: int = COLUMNS) -> Grid:
    return Grid(image=as_text(tiled(images, columns), MAX_GRID), rows=captions)


def pairs(space: Space, originals: Tensor, reconstructions: Tensor) -> Grid | Scatter:
    if not space.is_image:
        return dots(space, {"data": originals, "reconstructions": reconstructions})
    return stacked(originals, reconstructions, ["data", "reconstruction"])


def stacked(upper: Tensor, lower: Tensor, captions: list[str]) -> Grid:
    """Each of the first images above its partner."""
    columns = min(COLUMNS, len(upper))
    rows = min(4, len(upper) // columns)
    both = torch.stack([each[: rows * columns].unflatten(0, (rows, columns)) for each in (upper, lower)], 1)
    return grid(both.flatten(0, 2), captions * rows, columns)


def dots(space: Space, groups: Mapping[str, Tensor]) -> Scatter:
    """Two numbers are shown in their own units, and all else along the first group's two main directions."""
    if space.shape == (2,) and len(space.names) == 2:
        axes, places = (space.names[0], space.names[1]), [space.in_units(each) for each in groups.values()]
    else:
        axes, places = COMPONENTS, components(*groups.values())
    return scatter(axes, dict(zip(groups, places, strict=True)))


def components(*groups: Tensor) -> list[Tensor]:
    """Each group's rows along the first group's two main directions."""
    flat = [functional.pad(each.flatten(1).double().cpu().nan_to_num(0, 0, 0), (0, 1)) for each in groups]
    centre = flat[0].mean(0)
    directions = torch.linalg.svd(torch.cat([flat[0] - centre, 0 * flat[0][:1]]), full_matrices=False).Vh[:2]
    return [(each - centre) @ directions.T for each in flat]


def scatter(axes: tuple[str, str], groups: Mapping[str, Tensor], grey: Sequence[str] = ()) -> Scatter:
    points = {name: each[:MAX_DOTS].T.tolist() for name, each in groups.items()}
    return Scatter.model_validate({"axes": axes, "points": points, "grey": grey})
