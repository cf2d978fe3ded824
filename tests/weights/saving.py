import json

import torch

from tests.conftest import require

SMALL_VIT = {"embed_dim": 48, "depth": 1, "num_heads": 3, "patch_size": 7, "img_size": 28}
IMAGES = torch.randn(2, 3, 28, 28, generator=torch.Generator().manual_seed(0))


NULL = object()


def edit(path, changes, section=None):
    """Changes a JSON file's keys. None removes one, and NULL sets it to null."""
    whole = json.loads(path.read_text())
    part = whole[section] if section else whole
    part.update(changes)
    for key in [key for key, value in changes.items() if value is None]:
        del part[key]
    path.write_text(json.dumps(whole, default=lambda null: None))


def randomised(model, seed=0):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    return model.eval()


def saved_by_timm(folder, name, **arguments):
    model = randomised(require("timm").create_model(name, **{"num_classes": 0} | arguments))
    require("timm.models._hub").save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return model


def transformers_model(seed, **options):
    transformers = require("transformers")
    shape = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 3, "image_size": 28}
    return randomised(transformers.Dinov2Model(transformers.Dinov2Config(**shape, **options)), seed)


def dinov3_of_transformers(folder, **options):
    transformers = require("transformers")
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3}
    shape |= {"patch_size": 7, "image_size": 28, "num_register_tokens": 4}
    model = randomised(transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**shape | options)))
    for module in model.modules():  # With small gains, attention would be nearly uniform, and hide the positions.
        if isinstance(module, torch.nn.LayerNorm):
            module.weight.data += 1
    model.save_pretrained(folder)
    return model
