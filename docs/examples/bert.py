"""A small BERT that learns to fill in masked bytes, from a text file with one sample on each line.

fastload doctor lines.txt --method bert.py:MaskedBytes --nodes 2 --addr HOST
fastload train lines.txt --method bert.py:MaskedBytes --nodes 2 --addr HOST --sync-every 8
"""

from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertForMaskedLM

import fastload

LENGTH, PADDING, MASK, IGNORED = 64, 256, 257, -100


class Lines(torch.utils.data.Dataset):
    """A plain indexed data set. fastload seeds torch for each sample, so a resumed run draws the same masks."""

    def __init__(self, path: Path) -> None:
        self.lines = [line[:LENGTH] for line in path.read_bytes().splitlines() if line]

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        line = self.lines[index]
        tokens = torch.tensor([*line, *[PADDING] * (LENGTH - len(line))])
        is_masked = torch.zeros(LENGTH, dtype=torch.bool)
        is_masked[torch.randperm(len(line))[: max(len(line) // 7, 1)]] = True
        return {
            "input_ids": tokens.masked_fill(is_masked, MASK),
            "attention_mask": tokens != PADDING,
            "labels": tokens.masked_fill(~is_masked, IGNORED),
        }


class MaskedBytes(fastload.Method):
    defaults: ClassVar = {"epochs": 3, "batch_size": 32, "optim.clip_grad": 1.0}

    def dataset(self, path: Path) -> Lines:
        return Lines(path)

    def build(self) -> nn.Module:
        shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = BertConfig(vocab_size=MASK + 1, pad_token_id=PADDING, max_position_embeddings=LENGTH, **shape)
        return BertForMaskedLM(config)

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).loss
