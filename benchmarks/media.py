"""Times crops of sounds and clips of videos through `pipe.loader()`, beside DataLoaders that have the files in memory.

The peers too decode only what they need: soundfile seeks to the crop, and PyAV to the key frame before the clip, from
frame times that it was given beforehand. torchcodec is timed if it can be imported. All have a worker for each core,
resample with soxr, and hand over float32 samples or uint8 frames. In each round, a new loader of each kind runs for one
epoch, and is then timed for whole epochs. A ratio is the median of the rounds' own ratios to the fastest peer.
"""

import io
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import soxr
import torch
from torchvision.transforms import v2

import headrace
from benchmarks.commands import parser_with_inputs
from benchmarks.workloads import CORES
from headrace import fields

_RATE, _CROP_SECONDS, _SOUND_SECONDS, _SOUNDS = 16_000, 2, 10, 32
_FRAMES, _STRIDE, _SIDE, _SCALE = 8, 4, 224, (0.5, 1.0)
_SOUND_KINDS = {"WAV": ("WAV", _RATE), "FLAC": ("FLAC", _RATE), "WAV at 44.1 kHz": ("WAV", 44_100)}
_TARGETS = {"audio": 1.5, "video": 1.3}


class Case(NamedTuple):
    column: str
    files: list[bytes]
    rows: int
    batch_size: int
    field: fields.Field
    peers: dict  # a function of a file's number for each


class Peer(torch.utils.data.Dataset):
    def __init__(self, case, function):
        self.case, self.function = case, function

    def __len__(self):
        return self.case.rows

    def __getitem__(self, number):
        return {self.case.column: self.function(number % len(self.case.files))}


def by_soundfile(files, number):
    with soundfile.SoundFile(io.BytesIO(files[number])) as file:
        length = _CROP_SECONDS * file.samplerate
        file.seek(np.random.randint(file.frames - length + 1))
        samples = file.read(length, "float32")
        return samples if file.samplerate == _RATE else soxr.resample(samples, file.samplerate, _RATE)


def clip_numbers(count):
    offsets = _STRIDE * np.arange(_FRAMES)
    return np.minimum(np.random.randint(max(1, count - offsets[-1])) + offsets, count - 1).tolist()


def cropped(frames):
    """OpenCV resizes these sooner than torchvision does."""
    shape = torch.empty(0, *frames[0].shape[:2])
    top, left, height, width = v2.RandomResizedCrop.get_params(shape, list(_SCALE), [3 / 4, 4 / 3])
    return np.stack([cv2.resize(frame[top : top + height, left : left + width], (_SIDE, _SIDE)) for frame in frames])


def frame_times(content):
    with av.open(io.BytesIO(content)) as container:
        return sorted(packet.pts for packet in container.demux(video=0) if packet.size)


def by_pyav(files, times, number):
    wanted, frames = [times[number][own] for own in clip_numbers(len(times[number]))], []
    with av.open(io.BytesIO(files[number])) as container:
        stream, reformatter = container.streams.video[0], av.video.reformatter.VideoReformatter()
        stream.thread_count = 1
        container.seek(wanted[0], stream=stream)
        for frame in container.decode(stream):
            if count := wanted.count(frame.pts):
                frames += [reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()] * count
            if frame.pts >= wanted[-1]:
                return cropped(frames)
    raise RuntimeError("The video has ended before the clip.")


def by_torchcodec(decoder_class, files, number):
    decoder = decoder_class(files[number], dimension_order="NHWC", num_ffmpeg_threads=1)
    return cropped(decoder.get_frames_at(clip_numbers(len(decoder))).data.numpy())


def sound_case(folder, kind, rate):
    """Recordings of ten seconds, which are the folder's sounds end to end."""
    read = (soundfile.read(path, dtype="float32", always_2d=True) for path in sorted(Path(folder).rglob("*.wav")))
    speech = np.concatenate([soxr.resample(samples.mean(axis=1), own, rate) for samples, own in read])
    files = []
    for samples in np.resize(speech, (_SOUNDS, _SOUND_SECONDS * rate)):
        soundfile.write(file := io.BytesIO(), samples, rate, format=kind)
        files.append(file.getvalue())
    rows = 2048 * _RATE // rate // 64 * 64
    field = fields.Audio(_RATE, _CROP_SECONDS)
    return Case("audio", files, rows, 64, field, {"soundfile": partial(by_soundfile, files)})


def video_case(folder):
    files = [path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.suffix in (".mp4", ".mkv", ".webm")]
    peers = {"PyAV": partial(by_pyav, files, list(map(frame_times, files)))}
    with suppress(ImportError, OSError, RuntimeError):
        from torchcodec.decoders import VideoDecoder

        peers["torchcodec"] = partial(by_torchcodec, VideoDecoder, files)
    crop = {"_target_": "albumentations.RandomResizedCrop", "size": [_SIDE, _SIDE], "scale": list(_SCALE)}
    return Case("video", files, max(96, len(files) // 8 * 8), 8, fields.Video(_FRAMES, _STRIDE, [crop]), peers)


def loader_of(name, case, table):
    if name in case.peers:
        options = {"shuffle": True, "drop_last": True, "num_workers": CORES, "persistent_workers": True}
        return torch.utils.data.DataLoader(Peer(case, case.peers[name]), case.batch_size, **options)
    typed = f"data.path={table}", f"loader.batch_size={case.batch_size}", "train.epochs=100000"
    return headrace.load(*typed, fields={case.column: case.field}).loader(workers=CORES, normalize=False)


def cpu_seconds():
    total = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def rates(name, case, table, seconds):
    """Samples for each second on the clock, and for each second of CPU."""
    loader, count = loader_of(name, case, table), 0
    for batch in loader:
        assert batch[case.column].shape[1:] in ((_CROP_SECONDS * _RATE,), (_FRAMES, _SIDE, _SIDE, 3))
    began, cpu = time.perf_counter(), cpu_seconds()
    while time.perf_counter() < began + seconds:
        count += sum(len(batch[case.column]) for batch in loader)
    measured = count / (time.perf_counter() - began), count / (cpu_seconds() - cpu)
    getattr(loader, "close", list)()
    return measured


def compare(title, case, table, rounds, seconds):
    """Yields a line of the report for each loader."""
    cells = pa.array([case.files[number % len(case.files)] for number in range(case.rows)], pa.large_binary())
    pq.write_table(pa.table({case.column: cells}), table, row_group_size=64, use_dictionary=False, compression="none")
    names = [*case.peers, "Headrace"]
    measured = np.array([[rates(name, case, table, seconds) for name in names] for _ in range(rounds)])
    ratios = np.median(measured / measured[:, :-1].max(axis=1, keepdims=True), axis=0)
    for name, (rate, cpu_rate), (ratio, cpu_ratio) in zip(names, np.median(measured, axis=0), ratios, strict=True):
        target = "" if name in case.peers else _TARGETS[case.column]
        yield f"| {title} | {name} | {rate:,.0f} | {ratio:.2f} | {1000 / cpu_rate:.3f} | {cpu_ratio:.2f} | {target} |"


def main():
    parser = parser_with_inputs(__doc__, photos=False)
    parser.add_argument("--sounds", help="a folder of WAV files")
    parser.add_argument("--videos", help="a folder of MP4, MKV or WebM files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="for which a loader is timed, at least")
    args = parser.parse_args()
    cases = {title: partial(sound_case, args.sounds, *own) for title, own in _SOUND_KINDS.items() if args.sounds}
    if args.videos:
        cases["video"] = partial(video_case, args.videos)
    if not cases:
        parser.error("give --sounds, --videos or both")
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    args.scratch.mkdir(parents=True, exist_ok=True)
    print("| files | loader | samples/s | ratio | ms of CPU for each | ratio by CPU | target |\n" + "|---" * 7 + "|")
    for title, make_case in cases.items():
        for line in compare(title, make_case(), table := args.scratch / "media.parquet", args.rounds, args.seconds):
            print(line, flush=True)
        table.unlink()


if __name__ == "__main__":
    main()
