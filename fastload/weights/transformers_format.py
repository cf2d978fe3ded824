"""A DINOv2 as transformers saves it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt

from fastload.errors import FastloadError
from fastload.models import namings
from fastload.models.blocks import NORM_EPS, swiglu_width
from fastload.models.namings import Tensors
from fastload.models.weights import ViTWeights
from fastload.weights import descriptions, folders, processors
from fastload.weights.configs import Config

_PLAIN, _WITH_REGISTERS = "dinov2", "dinov2_with_registers"
# Any model of transformers may have these keys. They record its origin, or concern its head, how its results are
# returned, or generating text. The precision is the user's choice, whatever the weights were saved in.
COMMON_KEYS = {
    *("architectures", "model_type", "transformers_version", "transformers_weights", "name_or_path", "torch_dtype"),
    *("dtype", "use_bfloat16", "attn_implementation", "torchscript", "tf_legacy_loss", "chunk_size_feed_forward"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_scores", "return_dict_in_generate"),
    *("id2label", "label2id", "num_labels", "problem_type", "finetuning_task", "task_specific_params"),
    *("initializer_range", "gradient_checkpointing", "use_cache", "is_encoder_decoder", "is_decoder"),
    *("add_cross_attention", "tie_encoder_decoder", "tie_word_embeddings", "max_length", "min_length", "do_sample"),
    *("early_stopping", "num_beams", "num_beam_groups", "diversity_penalty", "temperature", "top_k", "top_p"),
    *("typical_p", "repetition_penalty", "length_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("num_return_sequences", "remove_invalid_values", "transformers.js_config"),
}
# These concern only training, or the maps of features that a dense head is given.
_HARMLESS = {
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate", "layerscale_value", "use_mask_token"),
    *("out_features", "out_indices", "stage_names", "apply_layernorm", "reshape_hidden_states"),
}


def read(path: Path, whole: Config) -> ViTWeights:
    """`path` is the model's file or index, and `whole` is the configuration beside it."""
    # A model for depth or segmentation nests its backbone's configuration. The other keys are then its head's.
    config = whole.section("backbone_config") if "backbone_config" in whole else whole
    kind = config.take("model_type", str, "").replace("-", "_")
    if kind not in (_PLAIN, _WITH_REGISTERS):
        raise FastloadError(f"{path.parent} holds a model of the type {kind!r}. {namings.SUPPORTED}")
    for key, what in {"auto_map": "run a model's own code", "quantization_config": "read quantised weights"}.items():
        if key in whole:
            raise whole.refusal(key, f"fastload does not {what}. Name a plain DINOv2.")
    tensors = namings.find_backbone(folders.read_tensors(path), path).tensors
    if not config.take("qkv_bias", bool, True):
        tensors |= _biases_of_zero(tensors)
    known = {
        "heads": config.take("num_attention_heads", PositiveInt, 12),
        "mlp_ratio": config.take("mlp_ratio", PositiveFloat, 4),
        "position_offset": 0.0,
        "position_antialias": kind == _WITH_REGISTERS,
    }
    weights = ViTWeights.inferred(tensors, path, **known)
    _require_agreement(config, weights, kind)
    config.refuse_others({*COMMON_KEYS, *_HARMLESS, *descriptions.OWN_KEYS})
    weights = replace(weights, **descriptions.own_fields(config.values, config.origin))
    weights.require_known_bands(path.parent)
    if not weights.pixels.is_rgb8:  # These hold if the processor's file was left behind.
        weights = replace(weights, mean=weights.pixels.mean, std=weights.pixels.std)
    return replace(weights, **processors.read(path.parent, weights.pixels))


def _biases_of_zero(tensors: Tensors) -> Tensors:
    return {
        name.replace(".weight", ".bias"): torch.zeros_like(tensor[:, 0])
        for name, tensor in tensors.items()
        if name.endswith(".qkv.weight")
    }


def _require_agreement(config: Config, weights: ViTWeights, kind: str) -> None:
    model = weights.model
    config.require("hidden_act", "gelu", "gelu_python")
    config.require("layer_norm_eps", NORM_EPS)
    config.require("pruned_heads", {})
    config.require("head_dim", model.width // model.heads)
    config.require("interpolate_offset", model.position_offset)
    config.require("interpolate_antialias", model.position_antialias)
    config.require_as_in_weights("hidden_size", model.width)
    config.require_as_in_weights("num_hidden_layers", model.depth)
    config.require_as_in_weights("num_channels", weights.band_count)
    config.require_as_in_weights("use_swiglu_ffn", model.ffn == "swiglu")
    config.require_as_in_weights("num_register_tokens", model.registers)
    config.require_as_in_weights("patch_size", model.patch_size, [model.patch_size] * 2)
    least = (model.position_grid or 0) * model.patch_size
    sides = range(least, least + model.patch_size)  # What is left over beside the last patch is not used.
    config.require_as_in_weights("image_size", *sides, *([side, side] for side in sides))
    if model.registers and kind == _PLAIN:
        raise config.refusal("model_type", f"The weights beside it have registers, which need {_WITH_REGISTERS!r}.")


def resizes_positions_alike(weights: ViTWeights) -> bool:
    return (weights.model.position_offset, weights.model.position_antialias) == (0, bool(weights.model.registers))


def written(weights: ViTWeights) -> tuple[Tensors, dict[str, dict[str, Any]]]:
    """Gives the folder's tensors, and its JSON files by name."""
    model, ratio = weights.model, math.ceil(weights.model.mlp_ratio)
    tensors = weights.tensors if resizes_positions_alike(weights) else weights.at_training_size()
    hidden = swiglu_width(ratio * model.width) if model.ffn == "swiglu" else ratio * model.width
    config = {
        "architectures": ["Dinov2WithRegistersModel" if model.registers else "Dinov2Model"],
        "model_type": _WITH_REGISTERS if model.registers else _PLAIN,
        "hidden_size": model.width,
        "num_hidden_layers": model.depth,
        "num_attention_heads": model.heads,
        "mlp_ratio": ratio,
        "use_swiglu_ffn": model.ffn == "swiglu",
        "hidden_act": "gelu",
        "layer_norm_eps": NORM_EPS,
        "patch_size": model.patch_size,
        "image_size": math.isqrt(tensors["pos_embed"].shape[1] - 1) * model.patch_size,
        **({"num_register_tokens": model.registers} if model.registers else {}),
        "num_channels": weights.band_count,
        **descriptions.own_entries(weights),
    }
    documents = {folders.CONFIG: config, "preprocessor_config.json": processors.written(weights)}
    return namings.to_hugging_face(_with_hidden_units(tensors, hidden)), documents


def _with_hidden_units(tensors: Tensors, count: int) -> Tensors:
    """transformers takes only a whole MLP ratio. The units that fill it up have weights of zero, and change nothing."""

    def filled(tensor: torch.Tensor, axis: int) -> torch.Tensor:
        return F.pad(tensor.movedim(axis, -1), (0, count - tensor.shape[axis])).movedim(-1, axis)

    result = dict(tensors)
    for name, tensor in tensors.items():
        if ".mlp.fc1." in name:
            result[name] = filled(tensor, 0)
        elif ".mlp.w12." in name:  # The gates come first, and then the values.
            result[name] = torch.cat([filled(half, 0) for half in tensor.chunk(2)])
        elif name.endswith((".mlp.fc2.weight", ".mlp.w3.weight")):
            result[name] = filled(tensor, 1)
    return result
