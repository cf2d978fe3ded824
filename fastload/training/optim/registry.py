"""The optimisers that the setting `optim.name` can name."""

from fastload.training.optim.adamw import AdamW
from fastload.training.optim.muon import Muon
from fastload.training.optim.sgd import Sgd
from fastload.training.optim.update_rule import UpdateRule

OPTIMIZERS: dict[str, type[UpdateRule]] = {
    "adamw": AdamW,
    "muon": Muon,
    "sgd": Sgd,
}
