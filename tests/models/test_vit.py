import pytest
import torch

from fastload.models.vit import ViT, ViTSettings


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


def small_model(**changes):
    settings = ViTSettings(width=16, depth=2, heads=2, patch_size=4, position_grid=2, layerscale=3, **changes)
    model = ViT(settings)
    model.load_state_dict({name: settings.initial_value(name, p.shape, 0) for name, p in model.named_parameters()})
    return model


def test_drop_path_runs_each_branch_on_a_rescaled_subset_of_each_group():
    model = small_model(drop_path=0.4)
    crops, groups = [torch.randn(4, 3, 8, 8), torch.randn(10, 3, 4, 4)], ((4, 5), (10, 2))
    x, _ = model.embed(crops, None, None)
    subsets = iter(model.draw_drop_path(crops, 5).subsets(groups))
    for block in model.blocks:
        for branch in (lambda x, block=block: block.attend(x, groups), block.feed):
            kept = torch.zeros(40).index_fill(0, next(subsets).rows, 1)
            first, second = kept[:20].view(4, 5), kept[20:].view(10, 2)
            assert (first.sum(0).tolist(), first.var(1).sum(), second.sum(0).tolist()) == ([2] * 5, 0, [6] * 2)
            x = x + branch(x) * torch.cat([first.flatten() * 4 / 2, second.flatten() * 10 / 6])[:, None]
    expected = model.norm(torch.cat([x[:20:5], x[20::2], x[[1, 9]]]))
    found = model(crops, patches=torch.tensor([0, 7]), kept=model.draw_drop_path(crops, 5))
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(model(crops, kept=model.draw_drop_path(crops, 6)), expected[:14])
    direction, weights = torch.randn_like(found), [model.pos_embed, *model.blocks.parameters()]
    gradients = (torch.autograd.grad(features, weights, direction) for features in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("ffn", ["mlp", "swiglu"])
def test_every_module_is_called_and_can_be_swapped(ffn):
    model, called, crops = small_model(ffn=ffn), set(), [torch.randn(2, 3, 8, 8)]
    modules = set(model.modules()) - {model.blocks}
    for module in modules:
        module.register_forward_hook(lambda module, *_: called.add(module))
    before = model(crops)
    assert called == modules
    model.blocks[0].attn.proj = torch.nn.Identity()
    assert not torch.allclose(model(crops), before)
