import json
from typing import Annotated, Any

from typer import Argument, Option

from fastload.errors import UsageError, require_choice
from fastload.terminal import printable


def bench(
    file: Annotated[str, Argument(help="A beton or a converted folder, or its URL.")],
    recipe: Annotated[str, Option(metavar="multicrop|supervised|center")] = "multicrop",
    num_workers: Annotated[str, Option(metavar="auto|N", help="With auto, fixed counts are measured too.")] = "auto",
    device: Annotated[str, Option(metavar="D", help="cpu, cuda or cuda:N.")] = "cpu",
    decoder: Annotated[str, Option(metavar="D", help="auto, cpu, dali or nvimgcodec.")] = "auto",
    seconds: Annotated[float, Option(metavar="S", min=0, help="For each measurement.")] = 2.0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure the loader on this machine: images per second, time per stage, and a sweep over workers."""
    require_choice("--recipe", recipe, ("multicrop", "supervised", "center"))
    if num_workers != "auto" and not num_workers.isdecimal():
        raise UsageError(f"--num-workers must be auto or a number, not {num_workers!r}.")
    from fastload.data.finding import open_data
    from fastload.loader import throughput
    from fastload.loader.augment import recipes
    from fastload.loader.io.image_set import ImageSet
    from fastload.storage.cache import Cache

    # Without a cache, data at a URL is measured as in a first epoch.
    images = ImageSet(open_data(file, Cache(limit_gb=0)))
    crops = recipes.NAMED[recipe]()
    options: dict[str, Any] = {"device": device, "decoder": decoder}
    workers = "auto" if num_workers == "auto" else int(num_workers)
    result = throughput.measure(images, crops, seconds, num_workers=workers, **options)
    cores = max(round(result["cores"]), 1)
    counts = sorted({cores, 2 * cores, *(1 << n for n in range(cores.bit_length()))}) if workers == "auto" else []
    result["sweep"] = [
        {
            "num_workers": n,
            "images_per_s": throughput.measure(images, crops, seconds, num_workers=n, **options)["images_per_s"],
        }
        for n in counts
    ]
    if as_json:
        print(json.dumps({"file": str(images.data), "recipe": recipe, **result}))
        return
    stages = ", ".join(f"{stage} {ms:.2f}" for stage, ms in result["ms_per_image"].items())
    print(printable(f"{images.data}: {recipe} on {result['device']}"))
    print(
        f"{result['images_per_s']:,.0f} images/s with the {result['decoder']} decoder and the {result['renderer']} "
        "renderer"
    )
    print(f"ms per image: {stages}")
    if "network_wait" in result:
        print(f"waiting for the network: {result['network_wait']:.0%} of the time")
    print(f"{result['num_workers']} worker(s), {result['prefetch']} batches ahead: {result['reason']}")
    if counts:
        print("\nworkers  images/s")
    for row in result["sweep"]:
        print(f"{row['num_workers']:7}  {row['images_per_s']:8,.0f}")
