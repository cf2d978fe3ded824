import torch

from fastload.models.vit import ViT, ViTSettings
from fastload.weights.weights import Weights


def random_weights(**shape):
    model = ViTSettings(**{"width": 48, "depth": 2, "heads": 3, "patch_size": 7, "position_grid": 4, **shape})
    torch.manual_seed(0)
    return Weights(model, {name: 0.2 * torch.randn(p.shape) for name, p in ViT(model).named_parameters()}, 28)


def tokens(weights, images):
    return weights.build(torch.device("cpu")).tokens_of_last_blocks(images)[0]
