"""The recipe followed literally, with centring and a shared head: the peer of benchmarks/step.py.

On a GPU it runs under bf16 autocast, with torch's fused AdamW.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from fastload.methods.dinov2.head import HeadSettings
from fastload.methods.dinov2.network import group_of
from fastload.methods.dinov2.settings import Dinov2Settings


def _holder(**members: nn.Module | Tensor) -> nn.Module:
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, nn.Parameter(member) if isinstance(member, Tensor) else member)
    return module


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn = _holder(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width))
        self.mlp = _holder(fc1=nn.Linear(width, 4 * width), fc2=nn.Linear(4 * width, width))
        self.ls1, self.ls2 = _holder(gamma=torch.empty(width)), _holder(gamma=torch.empty(width))

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.attn.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.ls1.gamma * self.attn.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def feed(self, x: Tensor) -> Tensor:
        return self.ls2.gamma * self.mlp.fc2(F.gelu(self.mlp.fc1(self.norm2(x))))

    def forward(self, x: Tensor, drop_path: float) -> Tensor:
        for branch in (self.attend, self.feed):
            if drop_path:
                kept = torch.randperm(len(x), device=x.device)[: max(int(len(x) * (1 - drop_path)), 1)]
                x = x.index_add(0, kept, branch(x[kept]), alpha=len(x) / len(kept))
            else:
                x = x + branch(x)
        return x


def head(width: int, shape: HeadSettings) -> nn.Module:
    layers = (
        nn.Linear(width, shape.hidden),
        nn.Linear(shape.hidden, shape.hidden),
        nn.Linear(shape.hidden, shape.bottleneck),
    )
    prototypes = torch.randn(shape.prototypes, shape.bottleneck)
    return _holder(
        mlp=nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2]),
        last_layer=_holder(weight_g=torch.ones(shape.prototypes, 1), weight_v=prototypes),
    )


class Network(nn.Module):
    def __init__(self, settings: Dinov2Settings) -> None:
        super().__init__()
        model: Any = settings.model
        width = model.width
        self.grid = settings.crops.largest_size // model.patch_size
        self.backbone = _holder(
            cls_token=torch.empty(1, 1, width),
            pos_embed=torch.empty(1, 1 + self.grid**2, width),
            mask_token=torch.empty(1, width),
            patch_embed=_holder(proj=nn.Conv2d(3, width, model.patch_size, model.patch_size)),
            blocks=nn.ModuleList(Block(width, model.heads) for _ in range(model.depth)),
            norm=nn.LayerNorm(width, 1e-6),
        )
        self.dino_head = head(width, settings.head)

    def tokens(self, images: Tensor, masks: Tensor | None = None, drop_path: float = 0.0) -> Tensor:
        vit = self.backbone
        x = vit.patch_embed.proj(images)
        positions, cells = vit.pos_embed, x.shape[-1]
        if cells != self.grid:
            table = positions[:, 1:].unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2)
            table = F.interpolate(table, scale_factor=(cells + 0.1) / self.grid, mode="bicubic")
            positions = torch.cat([positions[:, :1], table.flatten(2).mT], 1)
        x = x.flatten(2).mT
        x = x if masks is None else torch.where(masks[..., None], vit.mask_token, x)
        x = torch.cat([vit.cls_token.expand(len(x), -1, -1), x], 1) + positions
        for block in vit.blocks:
            x = block(x, drop_path)
        return vit.norm(x)

    def logits(self, *parts: Tensor) -> tuple[Tensor, ...]:
        last, x = self.dino_head.last_layer, F.normalize(self.dino_head.mlp(torch.cat(parts)), eps=1e-12)
        return F.linear(x, last.weight_g * F.normalize(last.weight_v)).split([len(part) for part in parts])


def _cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    return -(targets * F.log_softmax(logits / 0.1, -1)).sum(-1)


def _koleo(x: Tensor) -> Tensor:
    x = F.normalize(x, eps=1e-8)
    nearest = (x @ x.T).detach().fill_diagonal_(-1).argmax(1)
    return -(F.pairwise_distance(x, x[nearest], eps=1e-8) + 1e-8).log().mean()


class Trainer:
    def __init__(self, settings: Dinov2Settings, student: Network) -> None:
        self.settings, self.student, self.teacher = settings, student, copy.deepcopy(student).requires_grad_(False)
        any_weight = next(student.parameters())
        self.centres = [any_weight.new_zeros(settings.head.prototypes) for _ in range(2)]
        groups: dict[object, list[nn.Parameter]] = {}
        for name, parameter in student.named_parameters():
            kind = group_of(name, parameter.shape, settings.encoder, settings.optim)
            groups.setdefault(kind, []).append(parameter)
        self.on_gpu = any_weight.is_cuda
        self.optimizer = torch.optim.AdamW(
            [{"params": group, "kind": kind} for kind, group in groups.items()], fused=self.on_gpu or None
        )

    def loss(self, global_crops: Tensor, local_crops: Tensor, masks: Tensor, values: dict[str, float]) -> Tensor:
        views, drop_path = len(local_crops), getattr(self.settings.model, "drop_path", 0.0)
        with torch.no_grad():
            tokens = self.teacher.tokens(global_crops.flatten(0, 1))
            logits = self.teacher.logits(tokens[:, 0], tokens[:, 1:][masks])
            cls_targets, patch_targets = (
                F.softmax((z - centre) / values["teacher_temperature"], -1)
                for z, centre in zip(logits, self.centres, strict=True)
            )
            self.centres = [0.9 * centre + 0.1 * z.mean(0) for z, centre in zip(logits, self.centres, strict=True)]
            del tokens, logits
        tokens = self.student.tokens(global_crops.flatten(0, 1), masks, drop_path)
        local_cls = self.student.tokens(local_crops.flatten(0, 1), None, drop_path)[:, 0]
        cls_logits, patch_logits = self.student.logits(torch.cat([tokens[:, 0], local_cls]), tokens[:, 1:][masks])
        dino = sum(
            _cross_entropy(target, student).mean()
            for teacher_view, target in enumerate(cls_targets.chunk(2))
            for student_view, student in enumerate(cls_logits.chunk(2 + views))
            if student_view != teacher_view
        ) / (2 + 2 * views)
        weights = (1 / masks.sum(1, keepdim=True).clamp(min=1)).expand_as(masks)[masks]
        ibot = (_cross_entropy(patch_targets, patch_logits) * weights).sum() / len(masks)
        return dino + ibot + 0.1 * sum(map(_koleo, tokens[:, 0].chunk(2)))

    def step(self, global_crops: Tensor, local_crops: Tensor, masks: Tensor, values: dict[str, float]) -> Tensor:
        with torch.autocast(global_crops.device.type, torch.bfloat16, enabled=self.on_gpu):
            loss = self.loss(global_crops, local_crops, masks, values)
        loss.backward()

        for part in (self.student.backbone, self.student.dino_head):
            nn.utils.clip_grad_norm_(part.parameters(), self.settings.optim.clip_grad)
        for group in self.optimizer.param_groups:
            group["lr"] = values[group["kind"].rate] * group["kind"].lr_multiplier
            group["weight_decay"] = values["weight_decay"] if group["kind"].decays else 0.0
        self.optimizer.step()
        self.optimizer.zero_grad()
        sides = (list(network.parameters()) for network in (self.teacher, self.student))
        get_ema_multi_avg_fn(values["momentum"])(*sides, None)
        return loss.detach()
