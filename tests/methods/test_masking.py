import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastload.methods.dinov2.masking import Masks, MaskSettings, capacity, draw_masks


def test_masks_follow_the_recipe():
    cells = torch.cat([draw_masks(MaskSettings(), 14, 0, step, 256, range(256)) for step in range(8)], 1)
    counts = cells.sum(-1).numpy()
    assert np.count_nonzero(counts) == counts.size // 2
    assert counts.max() <= 98
    np.testing.assert_allclose(np.quantile(counts[counts > 0], [0.1, 0.5, 0.9]) / 196, [0.14, 0.3, 0.46], atol=0.008)
    np.testing.assert_allclose(np.bincount((counts > 0).sum(0)) / counts.shape[1], [0.25, 0.5, 0.25], atol=0.03)
    grids = cells.view(-1, 14, 14)
    assert (grids[:, 1:] & grids[:, :-1]).sum() / grids[:, 1:].sum() > 0.65  # blocks; scattered cells would give 0.35


@given(
    st.integers(1, 16), st.integers(1, 60), st.integers(1, 60), st.floats(0, 1), st.floats(0, 0.5), st.floats(0.5, 1)
)
def test_any_slice_is_the_global_batchs_and_fits_the_capacity(grid, batch, slots, probability, low, high):
    settings, slots = MaskSettings(probability=probability, ratio=(low, high)), min(slots, batch)
    whole, room = draw_masks(settings, grid, 1, 2, batch, range(batch)), capacity(settings, grid, batch, slots)
    for start in range(batch - slots + 1):
        part = draw_masks(settings, grid, 1, 2, batch, range(start, start + slots))
        assert torch.equal(part, whole[:, start : start + slots])
        masks = Masks.pack(part, room, torch.device("cpu"))
        assert masks.cells.flatten()[masks.patches[masks.weights > 0]].sum() == part.sum()
