"""Making videos with the ffmpeg program, and asking it for their frames."""

import re
import shutil
import subprocess

import numpy as np
import pytest

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")
WIDTH, HEIGHT, FPS = 96, 64, 10
H264 = "-c:v libx264 -pix_fmt yuv420p -x264-params keyint=12:scenecut=0:bframes=3:b-adapt=0"


def ffmpeg(*arguments, given=None, level="error"):
    """A string stands for its words."""
    words = [word for each in arguments for word in (each.split() if isinstance(each, str) else [each])]
    done = subprocess.run(["ffmpeg", "-v", level, "-y", *words], input=given, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done


def waves(count, seed=0):
    """Smooth colours without symmetry, which move far from each frame to the next."""
    time, y, x, band = np.ogrid[:count, :HEIGHT, :WIDTH, :3]
    phase = x / (13 + 5 * band) + y / (19 - 4 * band) + time * (0.9 + 0.37 * band) + seed
    return (128 + 110 * np.sin(phase)).astype(np.uint8)


def write_video(path, options=H264, frames=None):
    frames = waves(40) if frames is None else frames
    path.parent.mkdir(parents=True, exist_ok=True)
    size = f"{frames.shape[2]}x{frames.shape[1]}"
    ffmpeg(f"-f rawvideo -pix_fmt rgb24 -s {size} -r {FPS} -i -", options, path, given=frames.tobytes())
    return path


def frames_by_ffmpeg(path, every_ms=1, filters="null"):
    """Gives the first frame of each interval, by its milliseconds after the first of all."""
    output = f"-an -vf {filters},showinfo -fps_mode passthrough -pix_fmt rgb24 -f rawvideo -"
    done = ffmpeg("-i", path, output, level="info")
    shown = re.findall(r"pts_time:(\S+).* s:(\d+)x(\d+)", done.stderr.decode())
    frames = np.frombuffer(done.stdout, np.uint8).reshape(len(shown), int(shown[0][2]), int(shown[0][1]), 3)
    firsts = {}
    for (time_s, _, _), frame in zip(shown, frames, strict=True):
        time_ms = round(1000 * (float(time_s) - float(shown[0][0])))
        firsts.setdefault(time_ms // every_ms, (time_ms, frame))
    return dict(firsts.values())
