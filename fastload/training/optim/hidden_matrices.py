"""Telling the matrices of a model's hidden layers from its other parameters."""

from collections.abc import Mapping

from torch import nn

from fastload.errors import FastloadError
from fastload.training.method import Group

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PRODUCTS = (nn.Linear, *_CONVOLUTIONS, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def hidden_matrices(model: nn.Module, groups: Mapping[str, Group]) -> list[str]:
    """Names those among the parameters of `groups`. Where a group does not say, the parameter's layer decides."""
    by_layer, found = _by_layer(model), []
    for name, group in groups.items():
        parameter = model.get_parameter(name)
        if group.hidden and (parameter.ndim < 2 or len(parameter) < 2):
            raise FastloadError(
                f"The group of {name} has hidden=True, but its shape {tuple(parameter.shape)} is not that of a "
                "matrix. Leave that out."
            )
        if parameter in by_layer if group.hidden is None else group.hidden:
            found.append(name)
    return found


def _by_layer(model: nn.Module) -> set[nn.Parameter]:
    """The weights of linear, convolutional, attention and recurrent layers, but for the input and the output layer.

    Those two are the first and the last that the model defines. An output layer may be of any type, as prototypes are.
    """
    matrices = {layer: [each for each in layer.parameters(recurse=False) if each.ndim > 1] for layer in model.modules()}
    layers = [layer for layer, own in matrices.items() if own]
    outer = [layer for layer in layers if isinstance(layer, _PRODUCTS + _EMBEDDINGS)][:1] + layers[-1:]
    inner = {layer for layer in layers if isinstance(layer, _PRODUCTS) and layer not in outer}
    # A weight may be shared with a layer of another kind, as an embedding's often is.
    others = {matrix for layer in layers if layer not in inner for matrix in matrices[layer]}
    # A weight with one input for each output mixes no features. Depthwise kernels are such.
    return {matrix for layer in inner for matrix in matrices[layer] if min(matrix.shape[:2]) > 1} - others
