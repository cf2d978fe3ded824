"""Other trainers at work on a Loader. As a program, this is one of two ranks, and writes down what it was given."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import fastload


def small(path, recipe=None, batch_size=13, **options):
    recipe = recipe or fastload.Supervised(size=8)
    return fastload.Loader(path, recipe=recipe, batch_size=batch_size, num_workers=1, **options)


def indices(batches):
    return [batch.indices.tolist() for batch in batches]


def lightning_results(path, batch_size, **strategy):
    import lightning
    from torchmetrics import MeanMetric

    results, view = defaultdict(list), fastload.CenterCrop(size=8)

    class Model(lightning.LightningModule):
        def __init__(self, name="train"):
            super().__init__()
            self.weight, self.name, self.mean = torch.nn.Parameter(torch.ones(1)), name, MeanMetric()

        def training_step(self, batch):
            results[self.name].append((batch if self.name == "sampler" else batch.indices).tolist())
            return self.weight.sum()

        def validation_step(self, batch):
            if self.trainer.state.fn == "validate":
                results["validate"].append(batch.indices.tolist())
            self.mean.update(batch.indices.float().mean(), weight=len(batch.labels))
            self.log("mean", self.mean)

        def test_step(self, batch):
            results["test"].append(batch.indices.tolist())

        def predict_step(self, batch):
            return batch.indices.tolist()

        def predict_dataloader(self):
            return small(path, batch_size=batch_size)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, batch_indices, *_):
            results["written"].append(list(batch_indices))

    def trainer(**options):
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
        return lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet, **strategy, **options)

    # The hook comes first, since in a new process it is then the first to import the Loader's class.
    results["predict"] = trainer(callbacks=[Writer()]).predict(Model())
    assert trainer().predict(Model(), small(path, batch_size=batch_size)) == results["predict"]
    trainer().fit(Model(), small(path, batch_size=batch_size), small(path, view, batch_size))
    results["mean"] = trainer().validate(Model(), small(path, view, batch_size), verbose=False)[0]["mean"]
    trainer().test(Model(), small(path, view, batch_size), verbose=False)
    trainer(overfit_batches=1).fit(Model("overfit"), small(path, batch_size=batch_size))
    sampler = fastload.RankAwareSampler(range(53), batch_size=batch_size)
    trainer().fit(Model("sampler"), DataLoader(range(53), batch_size, sampler=sampler))
    return results


def main(path, out):
    import accelerate
    import lightning

    results = lightning_results(path, 13, devices=2, strategy="ddp")
    (fabric := lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
    wrapped = fabric.setup_dataloaders(small(path))
    results["fabric"] = indices(wrapped) + indices(wrapped)
    accelerator = accelerate.Accelerator(cpu=True)
    training, validation = accelerator.prepare(small(path), small(path, fastload.CenterCrop(size=8)))
    results["skipped"] = indices(accelerator.skip_first_batches(training, 1))
    results["gathered"] = torch.cat([accelerator.gather_for_metrics(batch.indices) for batch in validation]).tolist()
    validation.batch_sampler.even_batches = False
    results["uneven"] = indices(validation)
    Path(out).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
