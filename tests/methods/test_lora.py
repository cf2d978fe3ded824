import pytest
import torch

import fastload
from fastload.models import lora
from fastload.weights.reader import read_weights
from tests import commands
from tests.commands import final_state
from tests.conftest import require
from tests.training.test_layouts import assert_same_run

SHORT = {"steps": 5, "batch_size": 8, "lora_rank": 4, "log_every": 1, "optim.peak_lr": 0.05, "loss.koleo_weight": 0}
SHORT |= {"head.prototypes": 32, "head.hidden": 16, "optim.freeze_backbone": 0}


@pytest.mark.slow
def test_only_the_last_block_norms_and_low_rank_terms_learn_and_the_export_merges_them(photos, vit, tmp_path):
    run = fastload.train(photos, init=vit, adapt="lora", set=SHORT, out=tmp_path / "run")
    before, after, state = read_weights(vit), read_weights(run), final_state(run)
    changed = {name for name, tensor in before.tensors.items() if not torch.equal(tensor, after.tensors[name])}
    assert changed == {n for n in before.tensors if "norm" in n or "blocks.1." in n or n == "blocks.0.attn.qkv.weight"}
    change = after.tensors["blocks.0.attn.qkv.weight"] - before.tensors["blocks.0.attn.qkv.weight"]
    assert [int(torch.linalg.matrix_rank(third, atol=1e-5)) for third in change.chunk(3)] == [4, 0, 4]
    assert "adam_mean.backbone.blocks.0.mlp.fc1.weight" not in state

    adapted, images = before.build(torch.device("cpu")), torch.randn(2, 3, 28, 28)
    lora.apply(adapted, 4)
    prefix = "teacher.backbone."
    adapted.load_state_dict({name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)})
    theirs = require("transformers").AutoModel.from_pretrained(
        fastload.export(run, format="huggingface", out=tmp_path / "exported")
    )
    torch.testing.assert_close(theirs(images).pooler_output, adapted([images]), rtol=1e-4, atol=1e-4)

    sharded = ["train", photos, "--init", vit, "--adapt", "lora", *commands.settings(**SHORT), "--procs-per-node", 2]
    commands.fastload(*sharded, "--out", tmp_path / "sharded")
    assert_same_run(tmp_path / "sharded", run, tolerance=2e-3)
