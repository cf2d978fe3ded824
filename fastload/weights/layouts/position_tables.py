"""Our ViT's position table for a library that resizes it in another way."""

import torch
from torch import Tensor

from fastload.models.vit import ViTSettings, resize_matrix, resize_positions


def table_for(sides: tuple[int, int], table: Tensor, vit: ViTSettings, antialias: bool) -> Tensor:
    """A square table from which plain bicubic resizing makes the positions that our ViT has for images of `sides`.

    For a square that is our own result, which the library then leaves alone. Otherwise the library shrinks one axis.
    Many tables shrink to our positions, and this is the one nearest to the square's.
    """
    rows, columns = (side // vit.patch_size for side in sides)
    grid = max(rows, columns)
    square = resize_positions(table, grid, grid, vit)
    if rows == columns:
        return square
    down, across = (resize_matrix(count, grid, 0, antialias, table.device).double() for count in (rows, columns))
    # These are (width, rows, columns).
    cells = square[0, 1:].T.unflatten(1, (grid, grid)).double()
    wanted = resize_positions(table, rows, columns, vit)[0, 1:].T.unflatten(1, (rows, columns)).double()
    cells = cells + down.pinverse() @ (wanted - down @ cells @ across.T) @ across.pinverse().T
    return torch.cat([table[:, :1], cells.flatten(1).T[None].to(table.dtype)], 1)
