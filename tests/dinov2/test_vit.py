import pytest
import torch

from fastload.dinov2.network import initial_value
from fastload.dinov2.vit import ViT, ViTSettings


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ({"width": 384, "depth": 12, "heads": 6}, 22_056_576),
        ({"width": 1024, "depth": 24, "heads": 16, "ffn": "swiglu"}, 304_794_880),
        ({"width": 1536, "depth": 40, "heads": 24, "ffn": "swiglu"}, 1_136_480_768),
    ],
)
def test_has_the_published_number_of_parameters(shape, parameters):
    with torch.device("meta"):
        model = ViT(ViTSettings(patch_size=14, position_grid=37, **shape))
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


def test_drop_path_runs_each_branch_on_a_rescaled_subset_of_each_group():
    settings = ViTSettings(width=16, depth=2, heads=2, patch_size=4, position_grid=2, drop_path=0.4, layerscale=3)
    model = ViT(settings)
    model.load_state_dict({name: initial_value(name, p.shape, settings, 0) for name, p in model.named_parameters()})
    crops, groups = [torch.randn(4, 3, 8, 8), torch.randn(10, 3, 4, 4)], ((4, 5), (10, 2))
    x = torch.cat([model._embed(images, None).flatten(0, 1) for images in crops])
    subsets = iter(model._subsets(groups, 5, x))
    for block in model.blocks:
        for branch in (lambda x, block=block: block._attend(x, groups), block._feed):
            kept = torch.zeros(40).index_fill(0, next(subsets).rows, 1)
            first, second = kept[:20].view(4, 5), kept[20:].view(10, 2)
            assert (first.sum(0).tolist(), first.var(1).sum(), second.sum(0).tolist()) == ([2] * 5, 0, [6] * 2)
            x = x + branch(x) * torch.cat([first.flatten() * 4 / 2, second.flatten() * 10 / 6])[:, None]
    expected = model.norm(torch.cat([x[:20:5], x[20::2], x[[1, 9]]]))
    torch.testing.assert_close(model(crops, patches=torch.tensor([0, 7]), drop_path_seed=5), expected)
    assert not torch.allclose(model(crops, drop_path_seed=6), expected[:14])
