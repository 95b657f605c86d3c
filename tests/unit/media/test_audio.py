"""Holds `fields.Audio` equal to soundfile and soxr on whole files, and tries it on bad ones."""

import io
import struct

import av
import numpy as np
import pytest

from headrace import HeadraceError, fields, load
from headrace.errors import BadRow
from headrace.media.sounds import open_sound
from tests.support.media import all_rows, copied, in_order, reasons, sound, wave, whole_sound
from tests.support.tables import assert_same, joined

KINDS = [
    ("WAV", "PCM_16", 44_100, 2), ("WAV", "FLOAT", 8000, 1), ("WAV", "PCM_24", 16_000, 3), ("WAV", "ULAW", 8001, 1),
    ("FLAC", "PCM_16", 22_050, 2), ("MP3", None, 16_000, 1), ("OGG", "VORBIS", 16_000, 1), ("OGG", "OPUS", 24_000, 1),
    ("WAV", "GSM610", 8000, 1),
]  # fmt: skip


def crop(content, rate, start, length):
    with open_sound(memoryview(content)) as opened:
        opened.read(rate, start, out := np.empty(length, np.float32))
        return opened.length(rate), out


@pytest.mark.parametrize(("kind", "subtype", "rate", "channels"), KINDS)
def test_a_crop_is_that_part_of_the_whole_resampled_sound(kind, subtype, rate, channels, capfd):
    content = sound(wave(0, 40_001, channels), rate, kind, subtype)
    whole = whole_sound(content, 16_000)
    last = len(whole) - 700
    for start in [0, 1, last - 900, last, *np.random.default_rng(0).integers(0, last, 8).tolist()]:
        length, part = crop(content, 16_000, start, 700)
        assert length == len(whole)
        np.testing.assert_allclose(part, whole[start : start + 700], atol=2e-5)
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_whole_sounds_are_padded_to_the_longest_however_they_are_stored(tmp_path):
    files = [sound(wave(n, 300 + 100 * n), 8000, kind) for n, kind in enumerate(["WAV", "FLAC", "WAV", "FLAC"])]
    for number, content in enumerate(files):
        (tmp_path / f"_{number}.snd").write_bytes(content)
    paths = [f"_{number}.snd" for number in range(4)]
    structs = [{"bytes": files[n] if n % 2 else None, "path": paths[n]} for n in range(4)]
    columns = {"embedded": files, "named": paths, "either": structs}
    pipe = in_order(tmp_path, columns, dict.fromkeys(columns, fields.Audio(16_000)))
    batch = pipe.batch(0)
    expected = np.stack([np.pad(own := whole_sound(file, 16_000), (0, 1200 - len(own))) for file in files])
    for name in columns:
        assert (batch[name].dtype, batch[f"{name}_lengths"].tolist()) == (np.float32, [600, 800, 1000, 1200])
        np.testing.assert_allclose(batch[name], expected, atol=1e-6)
    np.testing.assert_array_equal(pipe.batch(0, 0, 2)["named"], batch["named"][:2, :800])
    from_headers = pipe.split.samples.fields["either"].lengths(all_rows(pipe))
    assert from_headers.tolist() == [600, 800, 1000, 1200]


def test_crops_are_random_in_training_central_in_validation_and_alike_at_any_world_size(tmp_path):
    ramp = np.arange(1000, dtype=np.float32) / 1024
    files = [sound(ramp[:length], 1000, subtype="FLOAT") for length in (1000, 1000, 101, 30)]
    pipe = in_order(tmp_path, {"audio": files}, {"audio": fields.Audio(1000, 0.1)}, validates=True)
    starts = np.array([1024 * pipe.batch(step)["audio"][:, 0] for step in range(10)])
    assert (len(set(starts[:, :2].ravel())) > 15, set(starts[:, 2]), set(starts[:, 3])) == (True, {0, 1}, {0})
    assert_same(pipe.batch(3), joined(pipe.batch(3, rank, 4) for rank in range(4)))
    batch = pipe.validation.batch(0)
    assert batch["audio_lengths"].tolist() == [100, 100, 100, 30]
    np.testing.assert_array_equal(batch["audio"][[0, 3]], [ramp[450:550], np.pad(ramp[:30], (0, 70))])


def test_bad_sounds_are_bad_rows_and_silence_is_none(tmp_path, capfd):
    wav, flac, mp3 = (sound(wave(0, 9000), kind=kind) for kind in ("WAV", "FLAC", "MP3"))
    from_a_pipe = wav[:40] + struct.pack("<I", 2**32 - 1) + wav[44:]
    cases = {
        None: "it has no audio",
        b"": "not a sound",
        b"<html>": "not a sound",
        wav[:30]: "cannot be decoded",
        wav[:9000]: "cut short",
        flac[: len(flac) // 2]: "its sound",
        mp3[: len(mp3) // 2]: "cut short",
        sound(np.zeros(0)): "empty",
        sound(np.array([0, np.nan]), subtype="FLOAT"): "not finite",
        sound(np.zeros(9), 5): "has 5 samples a second",
        sound(np.zeros(2001), 1000, "FLAC"): "lasts 2.0 s, more than fields.audio.max_seconds=2",
    }
    good = [sound(np.zeros(500)), sound(np.zeros(1), 48_000), from_a_pipe]
    bad = reasons(in_order(tmp_path, {"audio": [*cases, *good]}, {"audio": fields.Audio(max_seconds=2)}))
    assert sorted(bad) == list(range(len(cases)))
    for place, reason in enumerate(cases.values()):
        assert reason in bad[place]
    assert capfd.readouterr().err == ""


def by_ffmpeg(samples, kind, codec, rate, bit_rate=32_000):
    with av.open(file := io.BytesIO(), "w", format=kind) as container:
        stream = container.add_stream(codec, rate, layout="mono", bit_rate=bit_rate)
        frame = av.AudioFrame.from_ndarray(samples.T.copy(), "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "codec", "rate", "options"),
    [
        ("mp3", "libmp3lame", 24_000, {"bit_rate": 8000}),  # whose frames borrow bits from many before them
        ("mp3", "libmp3lame", 48_000, {}),
        ("mp2", "mp2", 48_000, {}),
        ("wav", "libmp3lame", 16_000, {}),
    ],
)
def test_so_is_a_crop_of_what_ffmpeg_has_written(kind, codec, rate, options):
    content = by_ffmpeg(wave(0, 30_000), kind, codec, rate, **options)
    whole = whole_sound(content, rate)
    for start in range(0, len(whole) - 700, 4100):
        length, part = crop(content, rate, start, 700)
        np.testing.assert_allclose(part, whole[start : start + 700], atol=2e-5)
    assert length == len(whole)


def test_opus_that_was_copied_out_of_webm_is_not_shifted():
    content = copied(by_ffmpeg(wave(0, 60_000), "webm", "libopus", 48_000), "ogg", list)
    for start in (0, 50_000):
        expected = whole_sound(content, 48_000)[start : start + 700]
        np.testing.assert_allclose(crop(content, 48_000, start, 700)[1], expected, atol=1e-3)


@pytest.mark.parametrize("is_loud_first", [False, True])
def test_an_mp3_that_does_not_state_its_length_is_read_to_its_real_end(is_loud_first):
    stated = sound(np.concatenate([np.zeros((9000, 1)), wave(0, 9000)][:: -1 if is_loud_first else 1]), kind="MP3")
    bare = stated[stated.index(stated[:2], 100) :]  # a length that is guessed from its first frame is far off
    whole, delay = whole_sound(stated, 16_000), 1105
    length, samples = crop(bare, 16_000, delay, len(whole))
    assert 0 <= length - delay - len(whole) < 1152
    np.testing.assert_allclose(samples, whole, atol=1e-6)


def test_mp3_files_that_were_joined_are_one_sound_unless_their_rates_differ():
    one, tag = sound(wave(0, 5000), kind="MP3"), b"ID3\3\0\0\0\0\0\4\xff\xfb\x90\0"
    assert 10_000 < crop(tag + one + tag + one + b"TAG" + bytes(125), 16_000, 0, 10_000)[0] < 15_000
    with pytest.raises(BadRow, match="changes its rate"):
        crop(one + sound(wave(0, 5000), 8000, "MP3"), 16_000, 0, 1)


@pytest.mark.parametrize("kind", ["WAV", "FLAC"])
def test_channels_that_cancel_each_other_do_not_give_silence(kind):
    left = (wave(0, 999) * 2**15).astype(np.int16)
    samples = crop(sound(np.hstack([left, -left]), kind=kind), 16_000, 0, 999)[1]
    np.testing.assert_array_equal(samples, left[:, 0] / 2**15)


@pytest.mark.parametrize("kind", ["RF64", "AIFF", "NIST", "OGG"])
def test_a_file_that_is_cut_short_is_not_taken_for_a_shorter_sound(kind):
    content = sound(wave(0, 40_000), kind=kind)
    assert crop(content, 16_000, 0, 1)[0] == 40_000
    with pytest.raises(BadRow, match="cut short"):
        crop(content[:-300], 16_000, 0, 1)


def test_nor_is_a_recording_whose_header_was_never_finished():
    wav = sound(wave(0, 999))
    stating = lambda size: wav[:40] + struct.pack("<I", size) + wav[44:]  # noqa: E731
    long_tag = b"LIST" + struct.pack("<I", 3000) + b"x" * 3000
    for content in (stating(0), wav + long_tag, wav + bytes(3000)):
        assert crop(content, 16_000, 0, 1)[0] == 999
    with pytest.raises(BadRow, match="not closed"):
        crop(stating(200), 16_000, 0, 1)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
def test_random_damage_gives_finite_samples_or_a_bad_row(kind, capfd):
    content, rng, refused = sound(wave(0, 3000, 2), kind=kind), np.random.default_rng(0), 0
    for _ in range(25):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(0, rng.choice([60, len(content)]), 3)] = rng.integers(0, 256, 3)
        try:
            assert np.isfinite(crop(damaged.tobytes(), 16_000, 0, 1)[1]).all()
        except BadRow:
            refused += 1
    assert refused
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_paths_are_confined_and_a_snapshot_still_finds_them(tmp_path, jobs_here):
    (table := tmp_path / "table").mkdir()
    long = sound(wave(0, 600_000))  # which is mapped, not read
    for path, content in {tmp_path / "out.wav": long, table / "_in.wav": long, table / "_notes": b"a" * 99}.items():
        path.write_bytes(content)
    chosen = {"audio": fields.Audio(seconds=0.1)}
    pipe = in_order(table, {"audio": ["_in.wav", "../out.wav", "_notes", "_gone"]}, chosen, "data.max_bad_rows=3")
    bad = reasons(pipe)
    assert ("lies outside" in bad[1], "is not a sound" in bad[2], "does not exist" in bad[3]) == (True,) * 3
    typed = f"data.path={table}", "shuffle.enabled=false", "loader.batch_size=1", "snapshot.enabled=true"
    np.testing.assert_array_equal(load(*typed, fields=chosen).batch(0)["audio"][0], pipe.batch(0)["audio"][0])


@pytest.mark.slow
def test_map_gets_a_sound_without_padding_and_the_batch_has_it_again(tmp_path):
    files = [sound(wave(number, 50 * number)) for number in (1, 3, 2)]
    measured = lambda sample: sample | {"seen": len(sample["audio"])}  # noqa: E731
    batch = in_order(tmp_path, {"audio": files}, {"audio": fields.Audio()}, map=measured).batch(0)
    assert (batch["seen"].tolist(), batch["audio"].shape) == ([50, 150, 100], (3, 150))


@pytest.mark.parametrize(
    ("field", "cell", "message"),
    [
        (fields.Audio(16), b"", "fields.audio.rate=16 must be from 1,000"),
        (fields.Audio(seconds=0), b"", "fields.audio.seconds=0 must be a number above 0"),
        (fields.Audio(), 1.5, "holds .* Name a column of sound files"),
    ],
)
@pytest.mark.slow
def test_mistakes_are_named(tmp_path, field, cell, message):
    with pytest.raises(HeadraceError, match=message):
        in_order(tmp_path, {"audio": [cell]}, {"audio": field})
