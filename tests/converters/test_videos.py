"""`convert --every`, with the ffmpeg program as the oracle."""

import io
import re
import shutil
import struct
import sys
from contextlib import ExitStack

import av
import numpy as np
import pytest
from PIL import Image

from fastload import Beton, FastloadError, convert
from fastload.beton.pixels import RGB
from fastload.converters.encode.videos import decoding
from fastload.converters.write.split_writer import SplitWriter
from fastload.data.groups import file_of, stored_groups
from fastload.inference.plain_files import PlainFiles
from tests.converters.stored import names_in, samples_in
from tests.converters.videos import H264, HEIGHT, WIDTH, ffmpeg, frames_by_ffmpeg, needs_ffmpeg, waves, write_video

pytestmark = needs_ffmpeg


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """It lasts four seconds, and has B-frames and four key frames."""
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mp4", f"{H264} -movflags faststart")


def frames_of(video, out, every=0.001, **options):
    """Gives the stored frames by their times in milliseconds."""
    convert(video, out=out, every=every, overwrite=True, **{"format": "raw", "min_change": 0, "workers": 2} | options)
    return {round(1000 * float(name.partition("#t=")[2])): sample["image"] for name, sample in samples_in(out)}


def error_of(ours, theirs):
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(int) - theirs).mean()


def assert_same(ours, theirs, tolerance=1.5):
    assert sorted(ours) == sorted(theirs)
    assert max(error_of(ours[time], theirs[time]) for time in ours) < tolerance


def copies_of(video, root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(video, root / name)
    return root


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("open_gop.mp4", f"{H264}:open-gop=1"),
        ("refreshing.mp4", "-c:v libx264 -pix_fmt yuv420p -x264-params intra-refresh=1:keyint=8:scenecut=0"),
        ("variable.mkv", f"-vf settb=1/1000,setpts=N*N*3+N*20 -fps_mode passthrough -enc_time_base 1:1000 {H264}"),
        ("late.ts", f"{H264} -output_ts_offset 77.77"),
        ("hevc.mov", "-c:v libx265 -pix_fmt yuv420p -x265-params keyint=12:log-level=none -preset ultrafast"),
        ("vp9.webm", "-c:v libvpx-vp9 -pix_fmt yuv420p -g 12 -cpu-used 8"),
        ("h264.avi", H264),
        ("mpeg4.avi", "-c:v mpeg4 -bf 2 -q:v 2"),
        ("interlaced.mpg", "-c:v mpeg2video -bf 2 -q:v 2 -flags +ildct"),
    ],
)
def test_each_interval_gives_its_first_frame(name, options, tmp_path):
    video = write_video(tmp_path / name, options)
    # An AVI has no times of showing, so ffmpeg's are guesses. Its frames come at a constant rate.
    filters = {".avi": "settb=1/10,setpts=N", ".mpg": "scale=interl=1"}.get(video.suffix, "null")
    expected = frames_by_ffmpeg(video, 1150, filters)
    assert len(expected) >= 4
    assert_same(frames_of(video, tmp_path / "out", 1.15), expected)
    assert not (tmp_path / "out/skipped.txt").exists()


def test_an_edit_list_hides_frames(clip, tmp_path):
    ffmpeg("-ss 0.75 -i", clip, "-c copy", cut := tmp_path / "cut.mp4")
    ours = frames_of(cut, tmp_path / "out", 0.5)
    assert_same(ours, frames_by_ffmpeg(cut, 500))
    assert error_of(ours[0], waves(40)[8]) < 6
    assert not (tmp_path / "out/skipped.txt").exists()


def test_time_runs_on_in_recordings_that_were_joined(clip, tmp_path):
    ffmpeg("-i", clip, "-c copy -mpegts_flags initial_discontinuity", half := tmp_path / "half.ts")
    (joined := tmp_path / "joined.ts").write_bytes(half.read_bytes() * 2)
    assert_same(frames_of(joined, tmp_path / "out", 0.7), frames_by_ffmpeg(joined, 700))


def test_only_the_packets_that_are_needed_are_decoded(clip, tmp_path, monkeypatch):
    decoded, needed_frames = [], decoding._needed_frames
    monkeypatch.setattr(decoding.Decoder, "carefully", None)
    monkeypatch.setattr(
        decoding, "_needed_frames", lambda *given: (decoded.append(f) or f for f in needed_frames(*given))
    )
    assert sorted(frames_of(clip, tmp_path / "out", 1.3)) == [0, 1300, 2600, 3900]
    assert 4 <= len(decoded) <= 13


@pytest.mark.parametrize(
    "matrix", [(0, 1, -1, 0), (0, -1, 1, 0), (-1, 0, 0, -1), (-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0), (0, -1, -1, 0)]
)
def test_frames_are_turned_and_mirrored_as_the_flag_says(matrix, clip, tmp_path):
    content, (a, b, c, d) = bytearray(clip.read_bytes()), (value << 16 for value in matrix)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    (video := tmp_path / "turned.mp4").write_bytes(content)
    assert_same(frames_of(video, tmp_path / "out", 3), frames_by_ffmpeg(video, 3000))


def test_pixels_become_square_before_the_frame_is_turned_and_shrunk(tmp_path):
    # Versions of FFmpeg disagree on where subsampled colours lie when they resize, so this clip has them in full.
    clip = write_video(tmp_path / "clip.mp4", H264.replace("yuv420p", "yuv444p"))
    ffmpeg("-i", clip, "-c copy -aspect 2:1 -metadata:s:v rotate=90", video := tmp_path / "wide.mp4")
    stretched = frames_by_ffmpeg(video, 3000, "scale=64:128:flags=bicubic+full_chroma_int")
    assert_same(frames_of(video, tmp_path / "out", 3), stretched)
    assert_same(
        frames_of(video, tmp_path / "out", 3, max_side=50),
        frames_by_ffmpeg(video, 3000, "scale=25:50:flags=bicubic+full_chroma_int"),
    )


def test_the_advice_for_large_frames_gives_the_size_of_shrunk_ones(tmp_path, capsys):
    frames = np.random.default_rng(0).integers(256, size=(3, 1080, 1920, 3), dtype=np.uint8)
    video = write_video(tmp_path / "large.mp4", "-c:v mjpeg -q:v 2", frames)
    convert(video, out=tmp_path / "large", every=0.1)
    [advised_kb] = re.findall(r"the output would be about ([\d.]+) kB", capsys.readouterr().err)
    shrunk = Beton(convert(video, out=tmp_path / "small", every=0.1, max_side=512)["train"])
    assert 0.5 < 1000 * float(advised_kb) / sum(len(shrunk.stored_bytes("image", n)) for n in range(3)) < 2


@pytest.mark.parametrize(
    ("matrix", "levels", "form"),
    [
        ("bt709", "tv", "yuv420p"),
        ("bt709", "pc", "yuv420p"),
        ("smpte170m", "pc", "yuv444p"),
        ("bt709", "pc", "yuv420p10le"),
    ],
)
def test_colours_follow_the_matrix_the_range_and_the_depth(matrix, levels, form, tmp_path):
    coding = f"-vf scale=out_color_matrix={matrix}:out_range={levels} -colorspace {matrix} -color_range {levels}"
    video = write_video(tmp_path / "a.mp4", f"{coding} -c:v libx264 -qp 0 -pix_fmt {form}", waves(1))
    ours = frames_of(video, tmp_path / "out")
    assert_same(ours, frames_by_ffmpeg(video))
    assert error_of(ours[0], waves(1)[0]) < 3.5


def test_jpegs_are_encoded_once_and_alike_by_any_number_of_workers(clip, tmp_path):
    ours = frames_of(clip, tmp_path / "two", 0.3, format=None)
    assert_same(ours, frames_by_ffmpeg(clip, 300), 4)
    frames_of(clip, tmp_path / "one", 0.3, format=None, workers=1)
    assert (tmp_path / "one/train.beton").read_bytes() == (tmp_path / "two/train.beton").read_bytes()
    frames_of(clip, tmp_path / "low", 0.3, format=None, quality=50)
    tables = Image.open(io.BytesIO(Beton(tmp_path / "low/train.beton").stored_bytes("image", 0))).quantization
    assert tables[0][0] == 16


def test_files_without_usable_video_are_named_with_the_reason(clip, tmp_path, capsys):
    root = copies_of(clip, tmp_path / "in", "good.mp4")
    for name, curve in (("pq.mp4", "smpte2084"), ("hlg.mp4", "arib-std-b67")):
        write_video(root / name, f"-c:v libx264 -pix_fmt yuv420p10le -color_trc {curve}", waves(1))
    ffmpeg(
        "-f lavfi -i sine=d=0.2 -i",
        clip,
        "-map 0 -map 1 -frames:v 1 -c:v png -disposition:v attached_pic",
        root / "song.mp4",
    )
    (root / "empty.mov").touch()
    # If FFmpeg followed these, it would find a good video.
    (root / "list.mp4").write_text("ffconcat version 1.0\nfile good.mp4\n")
    (root / "hls.ts").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{root}/good.mp4\n#EXT-X-ENDLIST\n")
    convert(root, out=tmp_path / "out", every=0.5)
    assert {*map(file_of, names_in(tmp_path / "out")["train"])} == {"good.mp4"}
    reasons = dict(line.split(": ", 1) for line in (tmp_path / "out/skipped.txt").read_text().splitlines())
    expected = {"pq.mp4": "HDR (PQ)", "hlg.mp4": "HDR (HLG)", "song.mp4": "only sound or a cover"}
    expected |= dict.fromkeys(("empty.mov", "list.mp4", "hls.ts"), "not a video")
    assert reasons.keys() == expected.keys()
    assert all(part in reasons[name] for name, part in expected.items())
    assert "6 videos could not be read in full" in capsys.readouterr().err
    with pytest.raises(FastloadError, match="Mend or remove it"):
        convert(root, out=tmp_path / "strict", every=0.5, on_error="fail")


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_damage_is_named_and_only_sound_frames_are_kept(suffix, clip, tmp_path):
    ffmpeg("-i", clip, "-c copy -movflags faststart", video := tmp_path / f"a.{suffix}")
    whole, content = frames_of(video, tmp_path / "out"), video.read_bytes()
    with av.open(video) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux()]
    # Packet 17 is a P-frame, and the three B-frames that are shown before it refer to it.
    start, size = packets[17][0] + packets[17][1] // 2, packets[17][1] // 3
    cases = [("damaged", content[:start] + bytes(size) + content[start + size :])]
    if suffix != "ts":  # That format does not say how long it is.
        cases += [("truncated", content[:start])]
    # Here the headers are lost too, so that the container may lose its way.
    cases += [("damaged", content[: packets[17][0] - 4] + bytes(400) + content[packets[17][0] + 396 :])]
    for fault, broken in cases:
        video.write_bytes(broken)
        kept = frames_of(video, tmp_path / "out")
        assert all(np.array_equal(frame, whole[time]) for time, frame in kept.items())
        sound = {*range(0, 1200, 100), *(range(2400, 4000, 100) if fault == "damaged" else ())}
        assert sound <= kept.keys() < whole.keys()
        assert f"a.{suffix}: it is {fault}" in (tmp_path / "out/skipped.txt").read_text()


def test_a_faulty_note_beside_a_frame_is_no_damage(clip, tmp_path):
    content = bytearray(clip.read_bytes())
    note = content.index(b"x264 - core") - 16  # The note's size ends here, before its identifier.
    content[note - 1] = 254
    content[note + 40 : note + 80] = bytes(40)
    (video := tmp_path / "a.mp4").write_bytes(content)
    assert_same(frames_of(video, tmp_path / "out", 1), frames_of(clip, tmp_path / "sound", 1), 1e-9)
    assert not (tmp_path / "out/skipped.txt").exists()


def test_a_small_moving_thing_counts_and_noise_does_not(tmp_path, capsys):
    scene = np.tile(waves(1), (12, 4, 4, 1)) // 2 + np.random.default_rng(0).integers(
        0, 16, (12, 4 * HEIGHT, 4 * WIDTH, 1), np.uint8
    )
    for number in range(6, 9):
        scene[number, 101:107, 30 * number : 30 * number + 6] += 90
    video = write_video(tmp_path / "still.mp4", "-c:v libx264 -pix_fmt yuv420p -g 4 -preset ultrafast", scene)
    assert sorted(frames_of(video, tmp_path / "out", 0.1, min_change=None)) == [0, 600, 700, 800, 900]
    assert "7 more are left out" in "".join(capsys.readouterr())
    assert len(frames_of(video, tmp_path / "out", 0.1, min_change=0)) == 12


def test_frames_share_their_videos_label_group_and_split(clip, tmp_path):
    names = [f"{kind}/p{number}_{take}.MP4" for kind in ("cat", "dog") for number in range(4) for take in "ab"]
    root, out = copies_of(clip, tmp_path / "in", *names), tmp_path / "out"
    convert(root, out=out, every=2, val_fraction=0.5)
    train, val = ({*map(file_of, own)} for own in names_in(out).values())
    assert (train | val, train & val) == ({*names}, set())
    assert all(sample["label"] == name.startswith("dog") for name, sample in samples_in(out))
    assert stored_groups(beton := Beton(out / "val.beton")) == [*map(file_of, beton.sources())]

    (table := tmp_path / "labels.csv").write_text("video,label\n" + "".join(f"{name},{name[-5]}\n" for name in names))
    convert(root, out=out, every=2, val_fraction=0.5, labels=table, group="{group}_*.MP4", overwrite=True)
    train, val = ({name[4:6] for name in own} for own in names_in(out).values())
    assert (train | val, train & val) == ({"p0", "p1", "p2", "p3"}, set())
    assert all(sample["label"] == ("_b." in name) for name, sample in samples_in(out))


def test_parts_and_appending_give_each_frame_once(clip, tmp_path):
    root, out = copies_of(clip, tmp_path / "in", "a.mp4", "b.mp4", "c.mp4"), tmp_path / "out"
    for part in (1, 2):
        convert(root, out=out, every=2, part=(part, 2))
    ffmpeg("-i", root / "c.mp4", "-c copy", root / "renamed.mkv")
    (root / "c.mp4").unlink()
    write_video(root / "d.mp4", frames=waves(30, seed=1))
    convert(root, out=out, append=True)
    assert names_in(out) == {"train": [f"{name}.mp4#t={time}.000" for name in "abcd" for time in (0, 2)]}
    with pytest.raises(FastloadError, match="was made with --every 2"):
        convert(root, out=out, append=True, every=1)


def test_an_interrupted_conversion_resumes(clip, tmp_path, monkeypatch, capsys):
    convert(clip, out=tmp_path / "whole", every=0.1)
    count = SplitWriter._count
    monkeypatch.setattr("fastload.beton.writer._GATHERED_BYTES", 0)
    with monkeypatch.context() as patch:
        patch.setattr(SplitWriter, "_count", lambda self, *given: count(self, *given) if self.kept < 20 else sys.exit())
        with pytest.raises(SystemExit):
            convert(clip, out=tmp_path / "out", every=0.1)
    convert(clip, out=tmp_path / "out", every=0.1)
    assert "resumed after" in "".join(capsys.readouterr())
    assert (tmp_path / "out/train.beton").read_bytes() == (tmp_path / "whole/train.beton").read_bytes()


def test_without_every_videos_are_left_out_by_name(clip, tmp_path, capsys):
    root, out = copies_of(clip, tmp_path / "in", "stray.webm"), tmp_path / "out"
    for source in (root, root / "stray.webm"):
        with pytest.raises(FastloadError, match=r"stray\.webm.*--every 1"):
            convert(source, out=out)
    Image.fromarray(waves(1)[0]).save(root / "photo.jpg")
    convert(root, out=out, on_error="fail")
    assert names_in(out) == {"train": ["photo.jpg"]}
    with ExitStack() as cleanup:  # This is how `embed` and `predict` read a folder.
        assert list(PlainFiles.open(root, None, RGB, tmp_path, cleanup).sources()) == ["photo.jpg"]
    assert "".join(capsys.readouterr()).count("Left out 1 video: stray.webm") == 2
    convert(root, out=out, every=9, append=True)
    assert names_in(out) == {"train": ["photo.jpg", "stray.webm#t=0.000"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "takes seconds"),
        ({"every": float("nan")}, "takes seconds"),
        ({"min_change": 3}, "goes with --every"),
        ({"every": 1, "min_change": -1}, "from 0 to 255"),
        ({"every": 1, "tile": 32}, "does not go with --tile"),
    ],
)
def test_wrong_options_are_refused(options, message, clip, tmp_path):
    with pytest.raises(FastloadError, match=message):
        convert(clip, out=tmp_path / "out", **options)


def test_the_missing_extra_is_named(clip, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    for name in ("cutter", "containers"):
        monkeypatch.delitem(sys.modules, f"fastload.converters.encode.videos.{name}", raising=False)
    with pytest.raises(FastloadError, match="needs the 'video' extra"):
        convert(clip, out=tmp_path / "out", every=1)
