"""A backbone's weights under the official names, and their translation to and from other libraries' names."""

import math
import re
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fastload.dinov2.vit import ViT, ViTSettings, resize_positions
from fastload.errors import FastloadError

Tensors = dict[str, Tensor]

_OFFICIAL_WIDTHS = (384, 768, 1024, 1536)  # all with heads 64 wide
_HUGGING_FACE = {
    "cls_token": "embeddings.cls_token",
    "mask_token": "embeddings.mask_token",
    "register_tokens": "embeddings.register_tokens",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "norm.": "layernorm.",
    "blocks.": "encoder.layer.",
}
_HUGGING_FACE_IN_BLOCK = {
    ".attn.proj.": ".attention.output.dense.",
    ".ls1.gamma": ".layer_scale1.lambda1",
    ".ls2.gamma": ".layer_scale2.lambda1",
    ".mlp.w12.": ".mlp.weights_in.",
    ".mlp.w3.": ".mlp.weights_out.",
}
_THIRDS = [f".attention.attention.{third}." for third in ("query", "key", "value")]


@dataclass(frozen=True)
class Weights:
    model: ViTSettings
    tensors: Tensors
    image_size: int  # of the global crops that it was trained on
    resize: int | None = None  # the evaluation view's short side, where it is not the usual one
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)

    @classmethod
    def inferred(cls, tensors: Tensors, origin: object, image_size: int | None = None, **known: Any) -> Self:
        """Reads the architecture off the shapes, and requires every tensor to fit it."""
        try:
            width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
            registers = tensors["register_tokens"].shape[1] if "register_tokens" in tensors else 0
            swiglu = "blocks.0.mlp.w3.weight" in tensors
            ratio = tensors[f"blocks.0.mlp.{'w3' if swiglu else 'fc2'}.weight"].shape[1] / width
            grid = math.isqrt(tensors["pos_embed"].shape[1] - 1)
        except (KeyError, ValueError, IndexError) as error:
            raise FastloadError(f"{origin} does not hold a DINOv2 backbone: {error} is missing or misshapen.") from None
        if "heads" not in known and width not in _OFFICIAL_WIDTHS:
            raise FastloadError(
                f"{origin} does not say how many heads its width of {width} has. Use a run or a Hugging Face "
                "folder, or train with --set model.heads=N."
            )
        shape: dict[str, Any] = {
            "width": width,
            "depth": 1 + max(int(name.split(".")[1]) for name in tensors if re.match(r"blocks\.\d+\.", name)),
            "heads": width // 64,
            "patch_size": patch,
            "registers": registers,
            "ffn": "swiglu" if swiglu else "mlp",
            "mlp_ratio": (4 if abs(1.5 * ratio - 4) < 12 / width else 1.5 * ratio) if swiglu else ratio,
            "position_grid": grid,
            "position_offset": 0.0 if registers else 0.1,
            "position_antialias": bool(registers),
        }
        # Released tables are for 518 px, but the models were trained, and are evaluated, at 224.
        weights = cls(ViTSettings(**shape | known), tensors, image_size or (224 if grid == 37 else grid * patch))
        weights.require_fit(weights.model, origin)
        return weights

    def require_fit(self, model: ViTSettings, origin: object) -> None:
        with torch.device("meta"):
            expected = {name: tuple(tensor.shape) for name, tensor in ViT(model).state_dict().items()}
        found = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        problems = [
            f"  {name}: {found.get(name, 'missing')}, where the model has {expected.get(name, 'no such tensor')}"
            for name in sorted(expected | found)
            if expected.get(name) != found.get(name)
        ]
        if problems:
            raise FastloadError(
                "\n".join([f"{len(problems)} tensors of {origin} do not match the model:", *problems[:8]])
            )

    def build(self, device: torch.device) -> ViT:
        with torch.device("meta"):
            model = ViT(self.model)
        model.load_state_dict({name: t.to(device, torch.float32) for name, t in self.tensors.items()}, assign=True)
        return model.requires_grad_(False)

    def at_training_size(self) -> Tensors:
        """With the position table as the model sees it at `image_size`, so that no library needs to resize it."""
        grid = self.image_size // self.model.patch_size
        return self.tensors | {"pos_embed": resize_positions(self.tensors["pos_embed"], grid, grid, self.model)}


def from_official(state: Any) -> Tensors:
    """A released backbone, or the teacher of the official trainer's export, whose heads are left out."""
    for wrapper in ("teacher", "model", "state_dict"):
        state = state[wrapper] if isinstance(state, dict) and isinstance(state.get(wrapper), dict) else state
    if not isinstance(state, dict):
        return {}
    return {
        re.sub(r"^blocks\.\d+\.(\d+\.)", r"blocks.\1", str(name).removeprefix("backbone.")): torch.as_tensor(tensor)
        for name, tensor in state.items()
        if isinstance(tensor, Tensor) and not str(name).startswith(("dino_head.", "ibot_head."))
    }


def _renamed(name: str, starts: dict[str, str], parts: dict[str, str]) -> str:
    name = next((new + name[len(old) :] for old, new in starts.items() if name.startswith(old)), name)
    return next((name.replace(old, new) for old, new in parts.items() if old in name), name)


def from_hugging_face(tensors: Tensors) -> Tensors:
    backwards = [{new: old for old, new in table.items()} for table in (_HUGGING_FACE, _HUGGING_FACE_IN_BLOCK)]
    result = {_renamed(re.sub(r"^dinov2\w*\.", "", name), *backwards): tensor for name, tensor in tensors.items()}
    for name in [name for name in result if _THIRDS[0] in name]:
        thirds = [name.replace(_THIRDS[0], third) for third in _THIRDS]
        if all(third in result for third in thirds):
            result[name.replace(_THIRDS[0], ".attn.qkv.")] = torch.cat([result.pop(third) for third in thirds])
    return result


def to_hugging_face(tensors: Tensors) -> Tensors:
    result = {_renamed(name, _HUGGING_FACE, _HUGGING_FACE_IN_BLOCK): tensor for name, tensor in tensors.items()}
    for name in [name for name in result if ".attn.qkv." in name]:
        for third, rows in zip(_THIRDS, result.pop(name).chunk(3), strict=True):
            result[name.replace(".attn.qkv.", third)] = rows
    return result


def to_timm(tensors: Tensors) -> Tensors:
    result = {
        _renamed(name, {}, {".w12.": ".fc1.", ".w3.": ".fc2."}): t
        for name, t in tensors.items()
        if name != "mask_token"
    }
    if "register_tokens" in result:  # timm then gives CLS no position
        result["reg_token"] = result.pop("register_tokens")
        result["cls_token"] = result["cls_token"] + result["pos_embed"][:, :1]
        result["pos_embed"] = result["pos_embed"][:, 1:]
    return result
