"""Holds `fields.Video` equal to PyAV's decoding of whole files, and tries it on bad ones."""

import io
import os
from contextlib import closing

import av
import numpy as np
import pytest
from torchvision.transforms import v2

from headrace import HeadraceError, fields
from headrace.errors import BadRow
from headrace.media.videos import Converter, open_movie
from headrace.pipeline.pictures import picture
from tests.support.media import copied, in_order, moving, reasons, sound, video, wave, whole_video
from tests.support.tables import REAL_FILES, assert_same, joined, needs_real_files

UNCHANGED = [v2.CenterCrop((32, 48))]
KINDS = {
    "B-frames": {"g": 10, "bf": 3, "b_strategy": 0},
    "open groups": {"x264-params": "keyint=8:open-gop=1:bframes=3:b-adapt=0:scenecut=0"},
    "uneven times": {"kind": "matroska", "g": 7, "times": [number**2 for number in range(30)]},
    "an edit list": {"g": 10, "times": list(range(-4, 26))},
    "fragments": {"g": 10, "muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "no index": {"kind": "matroska", "g": 10, "muxing": {"live": "1"}},
    "intra refresh": {"x264-params": "keyint=8:intra-refresh=1:bframes=0:scenecut=0"},
    "VP9": {"kind": "webm", "codec": "libvpx-vp9", "g": 10, "deadline": "realtime"},
    "MPEG-4": {"kind": "mov", "codec": "mpeg4", "g": 9, "bf": 2},
}


def decoded(content, numbers):
    with open_movie(memoryview(content), 10**6) as movie:
        count = movie.count_frames()
        return count, np.stack([Converter(frame)(frame) for frame in movie.frames(numbers)])


def assert_clips_are_of_the_whole(content, trials):
    whole, rng = whole_video(content), np.random.default_rng(0)
    for start in [0, len(whole) - 1, *rng.integers(0, len(whole), trials)]:
        numbers = np.minimum(start + rng.choice([1, 2, 3, 11]) * np.arange(3), len(whole) - 1)
        count, frames = decoded(content, numbers.tolist())
        assert count == len(whole)
        np.testing.assert_array_equal(frames, whole[numbers])


@pytest.mark.parametrize("kind", KINDS)
def test_a_clip_has_the_frames_that_decoding_the_whole_video_gives(kind):
    assert_clips_are_of_the_whole(video(moving(0, 30), **KINDS[kind]), 12)


@pytest.mark.parametrize("kind", ["B-frames", "MPEG-4"])
def test_so_it_has_if_the_times_only_count_the_packets_as_in_avi(kind):
    def counted(packets):
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = number * packet.duration
        return packets

    assert_clips_are_of_the_whole(copied(video(moving(0, 20), **KINDS[kind]), "mp4", counted), 5)


def test_vp8s_hidden_frames_are_not_counted():
    def hiding(packets):
        memoryview(packets[4])[0] &= ~0x10
        return packets

    content = copied(video(moving(0, 9), "webm", "libvpx", deadline="realtime"), "webm", hiding)
    assert len(whole_video(content)) == 8
    assert_clips_are_of_the_whole(content, 4)


def test_a_left_margin_that_the_stream_cuts_off_is_not_shown():
    assert decoded(video(moving(0, 1), **{"x264-params": "crop-rect=6,0,0,0"}), [0])[1].shape == (1, 32, 42, 3)


@needs_real_files
@pytest.mark.slow
@pytest.mark.parametrize("name", ["asl_gestures/again.mkv", "bottle-detection.mp4"])
def test_so_has_a_clip_of_a_real_video(name):
    assert_clips_are_of_the_whole((REAL_FILES / "video" / name).read_bytes(), 10)


def test_decoding_starts_at_the_key_frame_before_the_clip():
    content = video(moving(0, 30), g=10, bf=0, sc_threshold=0)
    damaged = bytearray(content)
    with av.open(io.BytesIO(content)) as container:
        for packet in list(container.demux())[1:20]:
            damaged[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    np.testing.assert_array_equal(decoded(damaged, [21, 23])[1], whole_video(content)[[21, 23]])
    with pytest.raises(BadRow):
        decoded(damaged, [19])


def test_clips_are_random_in_training_central_in_validation_and_alike_at_any_world_size(tmp_path):
    long, short = video(moving(0, 21), g=6), video(moving(1, 3), "matroska")
    (tmp_path / "_long.mp4").write_bytes(long)
    cells = [{"bytes": long, "path": None}, {"bytes": None, "path": "_long.mp4"}, {"bytes": short, "path": "a.mkv"}]
    chosen = {"video": fields.Video(3, 2, UNCHANGED, UNCHANGED)}
    pipe, whole = in_order(tmp_path, {"video": cells}, chosen, validates=True), whole_video(long)
    starts = set()
    for clip in (clip for step in range(5) for clip in pipe.batch(step)["video"][:2]):
        starts |= {start := next(n for n, frame in enumerate(whole) if np.array_equal(frame, clip[0]))}
        np.testing.assert_array_equal(clip, whole[start : start + 5 : 2])
    assert len(starts) > 4
    assert_same(pipe.batch(2), joined(pipe.batch(2, rank, 3) for rank in range(3)))
    expected = [whole[8:13:2], whole[8:13:2], whole_video(short)[[0, 2, 2]]]
    np.testing.assert_array_equal(pipe.validation.batch(0)["video"], expected)
    assert picture(pipe, pipe.batch(0)).width > 3 * 96


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.slow
def test_transforms_are_drawn_once_for_a_clip(tmp_path, fast_path):
    still = video(moving(0, 1) * 3, qp=0)
    augment = [v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.ColorJitter(0.5, 0.5)]
    chosen = {"video": fields.Video(3, augment=augment)}
    clips = in_order(tmp_path, {"video": [still] * 4}, chosen, f"loader.fast_path={fast_path}").batch(0)["video"]
    assert (clips.shape, clips.dtype) == ((4, 3, 16, 16, 3), np.uint8)
    assert (clips == clips[:, :1]).all()
    assert len({clip.tobytes() for clip in clips}) == 4


@pytest.mark.parametrize(("rotation", "mirrored"), [(90, False), (-90, False), (180, False), (0, True), (90, True)])
@pytest.mark.slow
def test_frames_are_turned_as_a_player_shows_them(tmp_path, rotation, mirrored):
    content = video(moving(0, 1), rotation=rotation, mirrored=mirrored)
    upright = np.rot90(whole_video(content)[0], rotation // 90)[:, :: -1 if mirrored else 1]
    batch = in_order(tmp_path, {"video": [content]}, {"video": fields.Video(1, 1, [v2.CenterCrop(20)])}).batch(0)
    top, left = (np.array(upright.shape[:2]) - 20) // 2
    np.testing.assert_array_equal(batch["video"][0, 0], upright[top : top + 20, left : left + 20])


def test_bad_videos_are_bad_rows_and_none_leads_to_another_file(tmp_path, capfd):
    good = video(moving(0, 25))
    (other := tmp_path / "_other.mp4").write_bytes(good)
    mkv, fragments = video(moving(0, 25), "matroska", g=2), video(moving(0, 25), **KINDS["fragments"])
    with av.open(silent := io.BytesIO(), "w", format="matroska") as container:
        stream = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), format="s16", layout="mono")
        frame.sample_rate, frame.pts = 8000, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    cases = {
        None: "it has no video",
        b"": "not a video",
        sound(wave(0, 99)): "not a video",
        f"ffconcat version 1.0\nfile {other}\n".encode(): "not a video",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{other}\n#EXT-X-ENDLIST\n".encode(): "not a video",
        good[:200]: "cannot be decoded",
        mkv[: len(mkv) // 2]: "cut short",
        fragments[: fragments.rindex(b"mdat") + 50]: "cut short",
        silent.getvalue(): "no video",
        video(moving(0, 1, 64, 64)): "64×64 pixels, more than data.max_pixels=2000",
        video(moving(0, 31)): "lasts 3.1 s, more than fields.video.max_seconds=3",
    }
    chosen = {"video": fields.Video(2, augment=UNCHANGED, max_seconds=3)}
    capfd.readouterr()
    bad = reasons(in_order(tmp_path, {"video": [*cases, good, mkv]}, chosen, "data.max_pixels=2000"))
    assert sorted(bad) == list(range(len(cases)))
    for place, reason in enumerate(cases.values()):
        assert reason in bad[place]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
@pytest.mark.slow
def test_random_damage_gives_frames_or_a_bad_row(tmp_path, kind):
    content, rng = video(moving(0, 8), kind, g=4), np.random.default_rng(0)
    damaged = np.tile(np.frombuffer(content, np.uint8), (40, 1))
    for own in damaged:
        own[rng.integers(0, len(content), 6)] = rng.integers(0, 256, 6)
    chosen = {"video": fields.Video(4, 2, [v2.Resize((8, 8))])}
    assert 0 < len(reasons(in_order(tmp_path, {"video": list(map(bytes, damaged))}, chosen))) < 40


@pytest.mark.slow
def test_decoding_starts_no_thread_so_workers_can_be_forked_after_it(tmp_path):
    chosen = {"video": fields.Video(2, augment=[v2.Resize((8, 8)), v2.Normalize([0.5] * 3, [0.25] * 3)])}
    content = video(moving(0, 4, 256, 256))
    threads = set(os.listdir("/proc/self/task"))  # noqa: PTH208
    with open_movie(memoryview(content), 10**6) as movie:
        movie.count_frames()
        convert = Converter(frame := next(movie.frames([1, 2])))
        convert(frame)
        assert set(os.listdir("/proc/self/task")) <= threads  # noqa: PTH208
    pipe = in_order(tmp_path, {"video": [content] * 2}, chosen, "train.epochs=1")
    expected = (pipe.batch(0)["video"].transpose(0, 1, 4, 2, 3) / 255 - 0.5) / 0.25
    with closing(pipe.loader(workers=1)) as loader:
        np.testing.assert_allclose(next(iter(loader))["video"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("field", "setting", "message"),
    [
        (fields.Video(0), "seed=0", "fields.video.frames=0 must be a whole number above 0"),
        (fields.Video(2), "loader.decode=device", "no video"),
    ],
)
@pytest.mark.slow
def test_mistakes_are_named(tmp_path, field, setting, message):
    with pytest.raises(HeadraceError, match=message):
        in_order(tmp_path, {"video": [b""]}, {"video": field}, setting)
