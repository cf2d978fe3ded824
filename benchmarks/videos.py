"""`convert --every` beside the ffmpeg program, which extracts the same frames as JPEGs of like quality."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import simplejpeg
import typer

from benchmarks import datasets, reporting
from fastload import Beton

FPS = 30
FFMPEG = ("ffmpeg", "-v", "error", "-nostdin", "-y")
# This gives about the same error as fastload's default quality. The results show both errors.
FFMPEG_SCALE = 2


def make_video(photographs: list[Path], folder: Path, height: int, seconds: int) -> Path:
    """Pans over a mosaic of the photographs, with a sensor's noise. x264 has its usual key frames and B-frames."""
    mosaic, video = datasets.mosaics(photographs, folder / "mosaic", 1) / "0.jpg", folder / "video.mp4"
    pan = f"crop={height * 16 // 9}:{height}:(iw-ow)*(1+sin(t/4))/2:(ih-oh)*(1+sin(t/7))/2"
    filters = f"scale=out_color_matrix=bt709:out_range=tv,format=yuv420p,loop=-1:1,{pan},noise=alls=4:allf=t"
    encoding = ("-c:v", "libx264", "-preset", "veryfast", "-colorspace", "bt709")
    subprocess.run(
        [*FFMPEG, "-framerate", str(FPS), "-i", mosaic, "-vf", filters, "-t", str(seconds), *encoding, video],
        check=True,
    )
    return video


def timed(*command: str | Path) -> dict[str, float]:
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} has failed.")
    cpu_s = usage.ru_utime + usage.ru_stime
    return {"wall_s": time.perf_counter() - started, "cpu_s": cpu_s, "peak_mb": usage.ru_maxrss / 1000}


def compare(video: Path, every: float, rounds: int) -> dict[str, Any]:
    """Both times include starting the program. fastload also compares the frames, shuffles them and writes a beton."""
    ours, theirs = video.with_name("beton"), video.with_name("jpegs")
    selection = ("-vf", f"select='not(mod(n,{round(every * FPS)}))'", "-fps_mode", "passthrough")
    options = ("--every", str(every), "--out", ours, "--overwrite")
    runs: dict[str, list[dict[str, float]]] = {"ffmpeg": [], "fastload": []}
    for _ in range(rounds):
        shutil.rmtree(theirs, ignore_errors=True)
        theirs.mkdir()
        runs["ffmpeg"].append(timed(*FFMPEG, "-i", video, *selection, "-q:v", str(FFMPEG_SCALE), theirs / "%06d.jpg"))
        runs["fastload"].append(timed(sys.executable, "-m", "fastload", "convert", video, *options))
    beton, files = Beton(ours / "train.beton"), sorted(theirs.iterdir())
    if len(beton) != len(files):
        sys.exit(f"fastload took {len(beton)} frames, and ffmpeg {len(files)}.")
    first = beton.stored_bytes("image", list(beton.sources()).index(f"{video.name}#t=0.000")).tobytes()
    result: dict[str, Any] = {"frames": len(files)}
    # ffmpeg leaves BT.709's values in its JPEGs, which are read as BT.601's. So each is judged by what it means.
    for name, jpeg, matrix in (("ffmpeg", files[0].read_bytes(), "bt601"), ("fastload", first, "bt709")):
        result[name] = {key: reporting.summary([run[key] for run in runs[name]]) for key in runs[name][0]}
        result[name] |= {"first_kb": len(jpeg) / 1000, "first_psnr_db": _psnr(jpeg, video, matrix)}
    for key in ("wall_s", "cpu_s"):
        result[f"{key}_ratio"] = reporting.summary([b[key] / a[key] for a, b in zip(*runs.values(), strict=True)])
    return result


def _psnr(jpeg: bytes, video: Path, matrix: str) -> float:
    scale = f"scale=in_color_matrix={matrix}:flags=accurate_rnd+full_chroma_int"
    command = (*FFMPEG, "-i", video, "-frames:v", "1", "-vf", scale, "-pix_fmt", "rgb24", "-f", "rawvideo", "-")
    exact = np.frombuffer(subprocess.run(command, check=True, capture_output=True).stdout, np.uint8)
    return float(10 * np.log10(255**2 / np.mean((simplejpeg.decode_jpeg(jpeg).ravel() - exact.astype(float)) ** 2)))


def main(
    images: Path,
    height: int = 1080,
    seconds: int = 60,
    rounds: int = 3,
    every: Annotated[list[float] | None, typer.Option(help="Default: 0.1, 1 and 10.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        video = make_video(datasets.jpegs_in(images, 64), Path(scratch), height, seconds)
        results = {f"every {step:g} s": compare(video, step, rounds) for step in every or (0.1, 1, 10)}
    for name, row in results.items():
        wall, cpu = (reporting.spread(row[f"{key}_ratio"]) for key in ("wall_s", "cpu_s"))
        print(f"{name}, {row['frames']} frames: {wall} × ffmpeg's wall time, and {cpu} × its CPU time")
        for program in ("ffmpeg", "fastload"):
            figures = (
                f"{key} {own['median'] if isinstance(own, dict) else own:.1f}" for key, own in row[program].items()
            )
            print(f"  {program}: {', '.join(figures)}")
    reporting.save("videos", results)


if __name__ == "__main__":
    typer.run(main)
