"""Keeping less for the backward pass of blocks. It is applied from outside."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from fastload.hardware import products
from fastload.models.blocks import Gate, LayerScale, bias_of, blocks_in, is_plain_linear


def keep_only_products(model: nn.Module) -> None:
    """Makes blocks that will be compiled keep as little as slim ones: their input, and the results of their products.

    The compiler fuses the norms and activations that are made again into the kernels of the backward pass.
    """
    contexts = partial(create_selective_checkpoint_contexts, _keeps_products)

    def forward(block: nn.Module, *inputs: Any) -> Tensor:
        plain = type(block).forward
        return checkpoint(plain, block, *inputs, use_reentrant=False, preserve_rng_state=False, context_fn=contexts)

    for block in blocks_in(model):
        block.forward = MethodType(forward, block)


def _keeps_products(_context: Any, operation: Any, *_arguments: Any, **_options: Any) -> CheckpointPolicy:
    name = operation.name()
    is_product = name in ("aten::mm", "aten::addmm") or "scaled_dot_product" in name
    return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE


def slim_blocks(model: nn.Module) -> None:
    """Makes eager blocks keep less memory for the backward pass, without repeating any matrix product.

    For each token, a plain block keeps about 19 vectors of the model's width. A slim one keeps 10 or 11.

    A linear layer does not keep an input that a norm or an activation can make again, and a layer scale does not keep
    the output of the linear layer before it. Each layer leaves a note on its result for the next, so every module is
    still called. A tensor from a hook or from a swapped layer has no note, and is kept as usual.
    """
    slim = _SlimLayers()
    for module in nn.ModuleList(blocks_in(model)).modules():
        if type(module) in (nn.LayerNorm, nn.GELU, Gate):
            module.forward = partial(slim.cheap, module.forward)
        elif is_plain_linear(module):
            module.forward = partial(slim.linear, module)  # type: ignore[method-assign]
        elif type(module) is LayerScale:
            module.forward = partial(slim.scale, module)  # type: ignore[method-assign]


class _Redo(NamedTuple):
    """The note on a tensor that equals function(argument)."""

    function: Callable[[Tensor], Tensor]
    argument: Tensor


class _Product(NamedTuple):
    """The note on a tensor that equals linear(x, weight, bias)."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    redo_x: _Redo


class _SlimLayers:
    """The layers' new forward passes. Only the latest note is held, since a note keeps its tensors alive."""

    def __init__(self) -> None:
        self._latest: tuple[Tensor, _Redo | _Product] | None = None

    def cheap(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        self._latest = function(x), _Redo(function, x)
        return self._latest[0]

    def linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        note = self._take_note(x)
        product = _Product(x, layer.weight, bias_of(layer), note if isinstance(note, _Redo) else _Redo(torch.detach, x))
        self._latest = _ScaledLinear.apply(None, None, *product), product
        return self._latest[0]

    def scale(self, layer: LayerScale, y: Tensor) -> Tensor:
        note = self._take_note(y)
        # In fp16, gamma × weight would underflow.
        if not isinstance(note, _Product) or note.bias is None or y.dtype == torch.float16:
            return y * layer.gamma
        return _ScaledLinear.apply(y.detach(), layer.gamma, *note)

    def _take_note(self, tensor: Tensor) -> _Redo | _Product | None:
        latest, self._latest = self._latest, None
        return latest[1] if latest and latest[0] is tensor else None


class _ScaledLinear(torch.autograd.Function):
    """linear(x, weight, bias) or, given that as `y`, gamma × y. The second takes the first's place in the graph."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor | None, gamma: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, redo_x: _Redo
    ) -> Tensor:
        ctx.redo = redo_x.function
        ctx.save_for_backward(gamma, weight, bias, redo_x.argument.detach())
        return products.linear(x, weight, bias) if y is None or gamma is None else y * gamma

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gamma, weight, bias, argument = ctx.saved_tensors
        if not any(ctx.needs_input_grad[place] for place in (1, 3, 4)):  # Gamma, the weight and the bias are frozen.
            scaled = weight if gamma is None else weight * gamma[:, None]
            return None, None, products.input_gradient(grad, scaled), None, None, None
        weight_grad = products.weight_gradient(grad, ctx.redo(argument))
        if bias is None:
            return None, None, products.input_gradient(grad, weight), weight_grad, None, None
        bias_grad = grad.sum(0)
        if gamma is None:
            return None, None, products.input_gradient(grad, weight), weight_grad, bias_grad, None
        # This is Σ grad × y over the rows, with y written out as x @ weight.T + bias.
        gamma_grad = (weight_grad * weight).sum(1) + bias_grad * bias
        x_grad = products.input_gradient(grad, weight * gamma[:, None])
        return None, gamma_grad, x_grad, weight_grad * gamma[:, None], bias_grad * gamma, None
