"""Every `fastload` line of the manual runs, on small stand-ins for the files, models and machines that it names."""

import re
import shlex
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

import fastload
from fastload.weights.export import export
from tests import rasters, volumes
from tests.commands import FASTLOAD, finished, free_address, settings, started
from tests.conftest import require
from tests.converters.videos import write_video
from tests.inference.classifiers import with_random_head
from tests.pictures import picture, write_tree
from tests.runs.backbones import random_weights
from tests.test_docs import PAGES
from tests.weights.saving import dinov3_of_transformers

SMALL_HEAD = {"head__prototypes": 32, "head__hidden": 32, "head__bottleneck": 16, "crops__local_crops": 1}
SMALL_VIT = {"model__width": 32, "model__depth": 1, "model__heads": 1}
SLOW_PAGES = (
    "segmenting.md",
    "classifying.md",
    "distilling.md",
    "nodes.md",
    "scientific.md",
    "sooner.md",
    "training.md",
)


def scripts():
    """Each block of commands stands alone, except that those of the tutorial build on each other."""
    for page in PAGES:
        blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S)
        is_slow = page.name in SLOW_PAGES
        for number, code in enumerate(["".join(blocks)] if page.name == "tutorial.md" else blocks):
            if lines := [shlex.split(line, comments=True)[1:] for line in re.findall("^fastload .*", code, re.M)]:
                yield pytest.param(lines, id=f"{page.name}-{number}", marks=[pytest.mark.slow] if is_slow else [])


def write_files(folder, contents):
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)


def write_photos(folder, splits=("",)):
    write_tree(folder, [f"./{split}/{kind}/{n}.jpg" for split in splits for kind in ("cat", "dog") for n in range(12)])


def write_archive(path):
    write_photos(loose := path.with_name("loose"))
    with zipfile.ZipFile(path, "w") as archive:
        for number, file in enumerate(sorted(loose.rglob("*.jpg"))):
            archive.write(file, f"{number}.jpg")
    path.with_name("labels.csv").write_text("".join(f"{number}.jpg,{'ab'[number % 2]}\n" for number in range(24)))


def write_converted(path):
    write_photos(source := path.parent.with_name(path.name), ("train", "val"))
    fastload.convert(source, out=path, quiet=True)


def write_model(path):
    """A local folder comes before a model of that name on Hugging Face, so nothing is downloaded."""
    path.parent.mkdir(exist_ok=True)
    weights = random_weights()
    # Without these constants the vectors differ from image to image, so that `similar` does not pair them all.
    for name, tensor in weights.tensors.items():
        if name.endswith(("bias", "cls_token", "pos_embed")):
            tensor.zero_()
    export(weights, "huggingface", path)


def write_classifier(path):
    path.parent.mkdir(exist_ok=True)
    export(with_random_head(random_weights()), "huggingface", path)


def write_run(path):
    provide(data := path.parents[1] / "betons/imagenet", "betons/imagenet")
    fastload.train(data, config="tiny", batch_size=8, set={"steps": 2}, out=path)


def write_dicoms(folder):
    require("pydicom")
    write_files(folder, {f"{n}.dcm": rasters.dicom(rasters.scene(n, white=400)[..., 0]) for n in range(4)})


def write_series(folder):
    require("pydicom")
    for patient in range(8):
        scan = volumes.stored_as(volumes.anatomy(seed=patient))
        volumes.write_files(folder, volumes.series(*scan, prefix=f"p{patient}-", PatientID=str(patient)))


def write_livers(folder):
    require("nibabel")
    for name, values in (("imagesTr", volumes.anatomy()), ("labelsTr", volumes.anatomy().repeat(2, 1)[:, :8] % 3)):
        volumes.write_files(folder.parent, {f"{name}/liver_0.nii.gz": volumes.nifti(*volumes.stored_as(values))})


def write_slides(folder):
    require("openslide")
    write_files(folder, {f"{n}.svs": rasters.slide(n) for n in range(10)})


def write_clips(folder):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")
    first = write_video(folder / "0.mp4")
    for number in range(1, 40):
        shutil.copy(first, folder / f"{number}.mp4")


def write_streets(folder):
    write_tree(folder, [f"images/{number}.jpg" for number in range(12)])
    (folder / "masks").mkdir()
    for file in (folder / "images").iterdir():
        Image.open(file).convert("L").point(lambda grey: grey % 3).save(folder / "masks" / f"{file.stem}.png")


def write_converted_streets(path):
    write_streets(source := path.parent.with_name(path.name))
    fastload.convert(source, masks=source / "masks", out=path, quiet=True)


STAND_INS = {
    "streets/": write_streets,
    "betons/streets": write_converted_streets,
    "imagenet/": lambda path: write_photos(path, ("train", "val")),
    "photos/": write_photos,
    "new/": lambda path: write_tree(path, [f"cat/new-{number}.jpg" for number in range(4)]),
    "/data/images": lambda path: write_tree(path, [f"cat/{number}.jpg" for number in range(64)]),
    "scans.zip": write_archive,
    "eurosat/": lambda path: write_files(
        path, {f"{n}.tif": rasters.tiff(rasters.scene(n, bands=13)) for n in range(9)}
    ),
    "plates/": lambda path: write_files(
        path, {f"r0{n}-ch{band}sk1fk1fl1.tiff": rasters.tiff(rasters.scene(n)) for n in range(3) for band in (1, 2)}
    ),
    "scans/": write_dicoms,
    "ct/": write_series,
    "liver/imagesTr": write_livers,
    "slides/": write_slides,
    "clips/": write_clips,
    "vitl16_short.yaml": lambda path: path.write_text("train:\n  batch_size_per_gpu: 8\nstudent:\n  block_chunks: 4\n"),
    "runs/imagenet": write_run,
    "runs/photos-classify": write_classifier,
    "new.jpg": lambda path: picture(99).save(path),
    "facebook/dinov3-vits16-pretrain-lvd1689m": dinov3_of_transformers,
    **dict.fromkeys(["betons/imagenet", "betons/photos", "betons/scans"], write_converted),
    **dict.fromkeys(["facebook/dinov2-small", "facebook/dinov2-base"], write_model),
}


def provide(path, name):
    if name in STAND_INS and not path.exists():
        STAND_INS[name](path)


def small(words):
    """Adds options to `train` and `doctor` that shrink the batch and the model."""
    if {"distill", "contrastive", "small-images", "classify", "segment"} & set(words):
        require("timm")
        return [*words, "--batch-size", "8"]
    return [
        *words,
        "--batch-size",
        "8",
        *settings(**SMALL_HEAD, **({} if {"--init", "--model"} & set(words) else SMALL_VIT)),
    ]


def run(words, folder):
    """A line for several nodes is run that many times, and they meet on loopback."""
    nodes = int(words[words.index("--nodes") + 1]) if "--nodes" in words else 1
    if "--addr" in words:
        words[words.index("--addr") + 1] = free_address()
    with started(*[[*FASTLOAD, *words]] * nodes, cwd=folder, env={"HF_HUB_OFFLINE": "1"}) as processes:
        finished(processes)


def train(words, folder):
    if "--init runs/" not in " ".join(words):
        shutil.rmtree(folder / "runs", ignore_errors=True)
    if words[1:] == [] or words[1].startswith("--"):
        # The line names no data, so it takes the only data set there is.
        provide(folder / "betons/imagenet", "betons/imagenet")
    if "--extend" in words:
        run(small([*(word for word in words if word != "--extend"), "--epochs", "1"]), folder)
    if "--change-data" in words:
        fastload.train(folder / words[1], out=folder / "runs/photos", config="tiny", batch_size=8, stop_after=1)
        run([*words, "--stop-after", "2"], folder)
        return
    run([*small(words), "--stop-after", "4" if "--extend" in words else "1"], folder)


@pytest.mark.parametrize("lines", list(scripts()))
def test_the_commands_run(lines, tmp_path, request):
    bucket = request.getfixturevalue("bucket").url if "s3://" in str(lines) else ""
    for line in lines:
        for name in (word.removesuffix("@best") for word in line):
            provide(tmp_path / name.lstrip("/"), name)
        words = [word.lstrip("/").replace("s3://bucket", bucket) for word in line]
        if words[0] == "train":
            train(words, tmp_path)
        elif words[0] == "doctor":
            run([*small(words), "--config", "tiny"], tmp_path)
        else:
            run(words, tmp_path)
    if (tmp_path / "vectors.npz").exists():
        assert np.load(tmp_path / "vectors.npz")["embeddings"].shape[0] == 24
