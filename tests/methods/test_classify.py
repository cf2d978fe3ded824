import gzip
import tarfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import fastload
from fastload import FastloadError
from fastload.methods.classify import losses
from fastload.methods.classify.method import Classify
from fastload.methods.classify.settings import ClassifySettings
from fastload.models import outputs
from fastload.models.heads import Classifier
from fastload.storage.cache import Cache
from fastload.training.advanced_method import RunContext, bind
from fastload.training.config import config_files
from fastload.training.data.opening import open_training_data
from fastload.weights import reader
from tests import commands
from tests.commands import final_state, metric_lines
from tests.conftest import DATA, require

NARROW = {"convnet.widths": [8, 16], "convnet.outputs": 8, "crops.size": 16}
SHORT = {"steps": 4, "batch_size": 7, "log_every": 1, "eval.every": 4}
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def coloured(label, seed):
    noise = np.random.default_rng(seed).integers(-40, 40, (28, 28, 3))
    return Image.fromarray((noise + list(COLOURS.values())[label]).astype(np.uint8))


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Five images of each class, and as many again without a label."""
    folder = tmp_path_factory.mktemp("colours")
    rows = ["file,label"]
    for number in range(30):
        coloured(number % 3, number).save(folder / f"{number}.png")
        rows += [f"{number}.png,{list(COLOURS)[number % 3]}"] if number < 15 else []
    (folder / "labels.csv").write_text("\n".join(rows))
    out = tmp_path_factory.mktemp("colour-betons")
    return fastload.convert(folder, labels=folder / "labels.csv", out=out, quiet=True)["train"]


def answers(run):
    """The names that the run gives a new image of each colour."""
    weights = reader.read_named(str(run))
    view, images = (
        weights.view(),
        np.stack([coloured(label, 99).resize([weights.image_size] * 2) for label in range(3)]),
    )
    images = (torch.from_numpy(images) / 255 - torch.tensor(view.mean)) / torch.tensor(view.std)
    logits = weights.build_predictor(torch.device("cpu"))(images.permute(0, 3, 1, 2))
    return [weights.head.classes[number] for number in logits.argmax(1)]


def test_the_losses_are_torchs():
    logits, labels = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 1, 2, 3, 3, 3])
    loss, accuracy = losses.one_class(logits, labels, torch.zeros(4).log_softmax(0), 0.1)
    torch.testing.assert_close(loss, F.cross_entropy(logits, labels, label_smoothing=0.1))
    assert accuracy == (logits.argmax(1) == labels).float().mean()
    several = F.one_hot(labels).to(torch.int8)
    several[:, 0] = -1
    expected = F.multilabel_soft_margin_loss(logits[:, 1:], several[:, 1:].float()) * 3
    torch.testing.assert_close(losses.several_classes(logits, several)[0], expected)


def test_a_rare_class_is_found_without_becoming_the_answer_to_everything():
    """Two unit normals at -1 and 1, with 98 of the first for 2 of the second. Equal priors put the border at 0."""
    labels = (torch.arange(20_000) % 50 == 0).long()
    values = torch.randn(20_000, 1, generator=torch.Generator().manual_seed(0)) + 2 * labels[:, None] - 1
    layer, log_priors = torch.nn.Linear(1, 2), torch.tensor([0.98, 0.02]).log()
    optimizer = torch.optim.LBFGS(layer.parameters(), line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (value := losses.one_class(layer(values), labels, log_priors, 0.1)[0]).backward()
        return value

    optimizer.step(loss)
    assert layer(torch.tensor([[-0.5], [0.5]])).argmax(1).tolist() == [0, 1]


def test_a_classifier_folds_into_one_linear_layer():
    vectors, classifier = 50 * torch.randn(9, 5) + 200, Classifier(5, 3)
    classifier.standardise_for(vectors)
    assert ((vectors - classifier.centre) / classifier.spread).square().mean() == pytest.approx(1)
    torch.testing.assert_close(F.linear(vectors, *classifier.as_linear()), classifier(vectors), atol=1e-4, rtol=0)


@pytest.mark.parametrize("order", ["random", "paged"])
def test_an_epoch_has_each_labelled_image_once_and_no_other(colours, order):
    settings = ClassifySettings(batch_size=5, data={"order": order}, model="convnet")
    data = open_training_data(Classify(), [colours], Cache()).with_settings(settings)
    labelled = [number for number, sample in enumerate(fastload.Beton(colours)) if sample["label"] >= 0]
    epochs = [data.order(settings, [], warn=False).samples(epoch, 0, 16).tolist() for epoch in (0, 1)]
    assert len(data) == 15 and sorted(epochs[0]) == sorted(epochs[1]) == labelled and epochs[0] != epochs[1]
    assert data.label_counts.having == [5, 5, 5]


def test_from_scratch_it_learns_from_five_images_a_class(colours, tmp_path, capfd):
    changes = NARROW | {"steps": 30, "batch_size": 15, "crops.mixup": 0.1, "optim.peak_lr": 0.02}
    assert answers(fastload.train(colours, method="classify", set=changes, out=tmp_path)) == list(COLOURS)
    assert "left out: 15 images without a label" in capfd.readouterr().err


def test_it_learns_several_labels_an_image_and_passes_over_unknown_ones(vit, tmp_path):
    """Each class lights one channel. Red is unknown in most images that have it, so as absent it would be lost."""
    has, rows = [[n & 1, n >> 1 & 1, n >> 2 & 1] for n in range(24)], ["file,red,green,blue"]
    (source := tmp_path / "in").mkdir()
    for number, (red, green, blue) in enumerate(has):
        Image.new("RGB", (28, 28), tuple(40 + number + 160 * own for own in has[number])).save(source / f"{number}.png")
        rows.append(f"{number}.png,{'' if red and number >= 8 else red},{green},{blue}")
    (source / "labels.csv").write_text("\n".join(rows))
    data = fastload.convert(source, out=tmp_path / "data", quiet=True)["train"]
    run = fastload.train(data, init=vit, adapt="head", lr=0.02, set={"steps": 60}, out=tmp_path / "run")
    found = {(int(path.partition(".")[0]), label) for path, label, _ in fastload.predict(run, data) if label}
    assert found == {(n, name) for n, own in enumerate(has) for name, mark in zip(COLOURS, own, strict=True) if mark}


def test_a_head_alone_computes_each_vector_once_and_is_kept_by_the_next_run(colours, vit, tmp_path, monkeypatch):
    seen, vectors = [], outputs.vectors
    monkeypatch.setattr(outputs, "vectors", lambda model, images: seen.append(images) or vectors(model, images))
    run = fastload.train(colours, init=vit, adapt="head", lr=0.02, set={"steps": 40}, out=tmp_path / "head")
    assert sum(len(images) for images in seen if images.any()) == 15
    assert answers(run) == list(COLOURS)
    ours, theirs = reader.read_named(str(run)), reader.read_named(str(vit))
    torch.testing.assert_close(ours.tensors, theirs.tensors, rtol=0, atol=0)
    still = {"steps": 1, "optim.head_lr": 0, "optim.final_lr": 0}
    later = fastload.train(colours, method="classify", init=run, lr=0, set=still, out=tmp_path / "later")
    torch.testing.assert_close(reader.read_named(str(later)).head_tensors, ours.head_tensors)
    fastload.train(colours, config=run / "config.yaml", out=run)


def test_a_head_on_oblong_crops_is_used_in_the_view_that_it_learnt_from(colours, vit, tmp_path, monkeypatch):
    seen, vectors = [], outputs.vectors
    monkeypatch.setattr(outputs, "vectors", lambda model, images: seen.append(images) or vectors(model, images))
    run = fastload.train(colours, init=vit, adapt="head", set={"steps": 1, "crops.size": [14, 42]}, out=tmp_path)
    recipe = fastload.load_model(run).recipe
    assert (recipe.size, recipe.short_side) == ((14, 42), 16)
    [batch] = fastload.Loader(colours, recipe=recipe, batch_size=30, num_workers=1)
    assert any(torch.allclose(seen[-1][0], image) for image in batch.images)


@pytest.mark.parametrize("adapt", ["full", "lora"])
def test_the_head_learns_first_and_lower_blocks_more_slowly(colours, vit, tmp_path, adapt):
    """AdamW's first step moves each weight by its rate."""
    changes = {"steps": 3, "batch_size": 5, "average": False, "optim.freeze_backbone_steps": 1, "optim.warmup": 0}
    options = {"method": "classify", "init": vit, "adapt": adapt, "lr": 0.01, "out": tmp_path}
    before, moved = reader.read_named(str(vit)).tensors, []
    for step in (1, 2):
        after = reader.read_named(f"{fastload.train(colours, set=changes, stop_after=step, **options)}@last").tensors
        moved.append({name: float((after[name] - before[name]).abs().max()) for name in before})
    assert not any(moved[0].values())
    last, first = (moved[1][f"blocks.{number}.norm1.bias"] for number in (1, 0))
    assert first / last == pytest.approx(0.8 if adapt == "full" else 1, rel=0.02)
    assert moved[1]["blocks.0.attn.qkv.weight"] and bool(moved[1]["blocks.0.mlp.fc1.weight"]) == (adapt == "full")


@pytest.mark.slow
@pytest.mark.parametrize("adapt", ["full", "head"])
def test_two_ranks_learn_and_resume_what_one_rank_does(colours, vit, tmp_path, adapt):
    options = {"method": "classify", "init": vit, "adapt": adapt, "set": SHORT}
    alone = fastload.train(colours, out=tmp_path / "alone", **options)
    two = tmp_path / "two"
    commands.fastload(
        "train", colours, "--config", alone / "config.yaml", "--procs-per-node", 2, "--stop-after", 2, "--out", two
    )
    fastload.train(colours, out=two)
    losses_of = [[line["loss"] for line in metric_lines(run) if "loss" in line] for run in (alone, two)]
    assert losses_of[1] == pytest.approx(losses_of[0], rel=1e-3)
    torch.testing.assert_close(final_state(two), final_state(alone), rtol=1e-2, atol=1e-3)


def test_a_stored_run_computes_the_same_and_resumes(tmp_path):
    (beton := tmp_path / "train.beton").write_bytes(gzip.decompress((DATA / "stored/catalog-1.beton.gz").read_bytes()))
    with tarfile.open(DATA / "stored/classifier-1.tar.xz") as archive:
        archive.extractall(tmp_path)
    stored = np.load(tmp_path / "logits.npz")
    logits = fastload.load_model(tmp_path / "run")(torch.from_numpy(stored["images"]))
    torch.testing.assert_close(logits, torch.from_numpy(stored["logits"]), rtol=1e-4, atol=1e-5)
    assert metric_lines(fastload.train(beton, out=tmp_path / "run"))[-1]["step"] == 3


def test_a_run_takes_in_new_images_but_no_new_class(tmp_path):
    def append(*names):
        for name in names:
            (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            coloured(list(COLOURS).index(path.parent.name), int(path.stem)).save(path)
        fastload.convert(tmp_path / "images", out=tmp_path / "data", append=True, quiet=True)

    options = {"method": "classify", "set": NARROW | {"steps": 3, "batch_size": 2}, "out": tmp_path / "run"}
    append("red/0.png", "green/1.png")
    fastload.train(tmp_path / "data", stop_after=1, **options)
    append("red/2.png")
    fastload.train(tmp_path / "data", stop_after=2, add_new_data=True, **options)
    append("blue/3.png")
    with pytest.raises(FastloadError, match="has gained 1 class"):
        fastload.train(tmp_path / "data", add_new_data=True, **options)
    assert fastload.load_model(fastload.train(tmp_path / "data", **options)).classes == ["green", "red"]


def test_ffcvs_recipe_has_its_rates_and_sizes():
    """The values are those of FFCV's rn50_88_epochs.yaml, with 312 steps an epoch."""
    require("timm")
    settings = ClassifySettings(**config_files.read_config("resnet50-imagenet"))
    method = bind(Classify(), RunContext(settings, settings.total_steps(1_281_167)))
    for epoch in (0, 1, 2, 45, 87.99):
        expected = np.interp(epoch, [0, 2, 88], [1.7e-4, 1.7, 0])
        rates = method.schedule(int(epoch * 312))
        assert rates["lr"] == rates["head_lr"] == pytest.approx(expected, abs=2e-3)
    smaller = settings.model_copy(update={"batch_size": 256})
    assert bind(Classify(), RunContext(smaller, 880)).schedule(20)["lr"] == pytest.approx(1.7 / 16, abs=1e-3)
    assert {step: recipe.size for step, recipe in method.recipes().items()} == {0: 160, 71 * 312: 192}
    assert method.evaluation_view().size / method.evaluation_view().short_side == pytest.approx(0.875, abs=2e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "tiny", "init": "VIT"}, "Leave one of them out"),
        ({"model": "tiny", "adapt": "lora"}, "needs weights"),
        ({"model": "timm/resnet18.a1_in1k"}, "names weights"),
        ({"model": "tiny", "set": {"crops.size": 20}}, "patches of 8 px"),
        ({"init": "VIT", "adapt": "head", "set": {"crops.flip_probability": 0}}, "flip_probability has no effect"),
        ({"init": "VIT", "set": {"lora_rank": 4}}, "lora_rank is for"),
        ({"weights": [1]}, "15 have no label"),
        ({"batch_size": 16}, "15 images"),
    ],
)
def test_what_cannot_work_is_refused(colours, vit, tmp_path, arguments, message):
    arguments = {key: vit if value == "VIT" else value for key, value in arguments.items()}
    with pytest.raises(FastloadError, match=message):
        fastload.train(colours, method="classify", out=tmp_path, **arguments)


def test_data_without_two_classes_is_refused(tmp_path):
    for labels, message in (([{}] * 2, "no class labels"), ([{"label": 0}] * 2, "only one class")):
        data = fastload.convert(
            [{"image": coloured(0, 0), **each} for each in labels], out=tmp_path / message, quiet=True
        )
        with pytest.raises(FastloadError, match=message):
            fastload.train(data["train"], method="classify", out=tmp_path / "run")
