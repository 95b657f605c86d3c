"""Makes small real sounds and videos, and decodes them whole with the reference libraries."""

import io

import av
import numpy as np
import pyarrow as pa
import soundfile
import soxr

from headrace import load
from headrace.samples.base import SplitTable
from tests.support.tables import pixels, write


def wave(seed, length, channels=1):
    """A rising tone in noise, so that no two stretches of it are alike."""
    rng, times = np.random.default_rng(seed), np.arange(length)[:, None]
    tone = np.sin(times * rng.uniform(0.02, 0.1, channels) * (1 + times / max(1, length)))
    return (0.4 * tone + rng.normal(0, 0.05, (length, channels))).astype(np.float32)


def sound(samples, rate=16_000, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind, subtype=subtype)
    return file.getvalue()


def whole_sound(content, rate):
    samples, stored_rate = soundfile.read(io.BytesIO(content), 10**6, dtype="float32", always_2d=True)
    return samples.mean(axis=1) if rate == stored_rate else soxr.resample(samples.mean(axis=1), stored_rate, rate)


def moving(seed, count, height=32, width=48):
    """Frames of a picture that slides sideways."""
    scene = pixels(seed, height, width + 2 * count)
    return [np.ascontiguousarray(scene[:, 2 * number : 2 * number + width]) for number in range(count)]


def video(frames, kind="mp4", codec="libx264", *, times=None, rotation=0, mirrored=False, muxing=None, **options):
    """`times` are in tenths of a second. The `options` are the encoder's."""
    with av.open(file := io.BytesIO(), "w", format=kind, container_options=muxing or {}) as container:
        stream = container.add_stream(codec, rate=10, options={name: str(own) for name, own in options.items()})
        stream.height, stream.width, stream.codec_context.thread_count = *frames[0].shape[:2], 1
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for number, own in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(own, format="rgb24").reformat(format="yuv420p", threads=1)
            frame.pts = times[number] if times else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def copied(content, kind, change):
    """The packets that `change` makes of a file's list of them, in a new file."""
    with av.open(io.BytesIO(content)) as source, av.open(file := io.BytesIO(), "w", format=kind) as container:
        stream = container.add_stream_from_template(source.streams[0])
        for packet in change([packet for packet in source.demux() if packet.size]):
            packet.stream = stream
            container.mux(packet)
    return file.getvalue()


def whole_video(content):
    with av.open(io.BytesIO(content)) as container:
        container.streams.video[0].thread_count = 1
        return np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)])


def in_order(folder, columns, fields, *overrides, validates=False, **functions):
    """A pipeline of some fields, whose first batch is the whole of a new table. It may validate on a copy."""
    write(folder / "0.parquet", table := pa.table(columns))
    if validates:
        overrides += (f"data.val_path={write(folder / 'copy.parquet', table)}", f"data.path={folder}/0.parquet")
    typed = f"data.path={folder}", "shuffle.enabled=false", f"loader.batch_size={len(table)}", *overrides
    return load(*typed, fields=fields, **functions)


def all_rows(pipe):
    index = pipe.split.index
    return next(SplitTable(index=index, storage=pipe.storage, classes=[]).read_in_order(index.num_rows))[1]


def reasons(pipe):
    """Why each bad row of an `in_order` pipeline is bad, by its number."""
    rows = all_rows(pipe)
    return pipe.split.samples.make(rows, np.arange(len(rows), dtype=np.uint64)).bad
