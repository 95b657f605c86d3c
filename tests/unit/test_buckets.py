"""Each global batch comes from one bucket, and every row comes once, with whatever else is set."""

import datetime
import io
import json
import random
from collections import Counter
from pathlib import Path

import albumentations
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import headrace
from headrace import HeadraceError, fields
from headrace.config.compose import load_settings
from headrace.order.access_order import AccessOrder
from headrace.pipeline.describe import describe
from tests.support.media import moving, sound, video, wave
from tests.support.tables import encode, pixels, write
from tests.support.texts import WORDS, save_tokenizer

EDGES = [3, 6, 9.5]


def numbers(name="t", rows=200, first=0, file=0, group_rows=7, **more):
    """Bucket 3 is rare, and the table is sorted by nothing."""
    rng = np.random.default_rng([first, rows])
    columns = {
        "id": first + np.arange(rows),
        "size": rng.integers(0, 101, rows) / 10,
        "weight": rng.choice([0, 1, 3], rows),
    }
    write(Path(name, f"{file}.parquet").absolute(), columns | more, group_rows)
    return dict(zip(columns["id"].tolist(), np.digitize((columns | more)["size"], EDGES).tolist(), strict=True))


def load(*typed, path="t", **more):
    usual = ["task=raw", "data.keep=[id]", "buckets.by=size", f"buckets.edges={EDGES}", "engine=local"]
    return headrace.load(*usual, *([f"data.path={path}"] if path else []), *typed, **more)


def ids_of(pipe, step, world_size=1):
    ranks = [pipe.batch(step, rank, world_size) for rank in range(world_size)]
    (bucket,) = {int(number) for own in ranks for number in own["bucket"]}
    return bucket, [int(n) for own in ranks for n in own["id"][own["valid"]]]


def steps_of_epoch(pipe, epoch):
    return range(pipe.first_step_of(epoch), pipe.first_step_of(epoch + 1))


def sources(weights=(None, None)):
    return [
        f"data.sources.{name}={{path: {name}, weight: {json.dumps(own)}}}"
        for name, own in zip("ab", weights, strict=True)
    ]


@pytest.mark.parametrize("seed", range(16))
def test_every_row_comes_once_through_changes_and_the_caches_know_when(seed):
    rng = random.Random(seed)
    lanes, is_mixed = (1, 2, 4, 1)[seed % 4], seed % 8 >= 4
    buckets = numbers("a", rng.choice([9, 60, 150])) | (numbers("b", rng.choice([2, 70]), 1000) if is_mixed else {})
    typed = [*(sources() if is_mixed else ["data.path=a"]), f"shuffle.lanes={lanes}", f"shuffle.enabled={seed < 13}"]
    typed += [f"shuffle.window_rows={rng.choice([14, 40, 1000])}", f"seed={seed}"]
    sizes = [rng.choice([4, 8, 12]) for _ in range(4)]
    pipe = load(*typed, f"buckets.batch_size={sizes}", path=None)
    assert pipe.num_samples == len(buckets)
    access, starts = AccessOrder([pipe.split.batcher]), pipe.split.order.table.starts
    for epoch in range(2):
        batches = {step: ids_of(pipe, step) for step in steps_of_epoch(pipe, epoch)}
        assert Counter(n for _, ids in batches.values() for n in ids) == dict.fromkeys(buckets, 1)
        short = Counter(bucket for bucket, ids in batches.values() if len(ids) != sizes[bucket])
        assert max(short.values(), default=0) <= (2 if is_mixed and lanes > 1 else 1)
        for step, (bucket, ids) in batches.items():
            assert {buckets[n] for n in ids} == {bucket} and ids_of(pipe, step, rng.choice([2, 4])) == (bucket, ids)
            visit, rows = access.visit_at(split=0, step=step), pipe.rows(step)
            for group in set((starts.searchsorted(rows, "right") - 1).tolist()):
                assert (0, group) in access.groups(visit) and access.next_visit((0, group), visit) == visit
            assert pipe.steps_of(rng.choice(rows), epoch) == [step]

    step, seen, wanted = 0, [], set(buckets)
    for limit in (90, 70):
        stop = rng.randrange(step, pipe.first_step_of(1))
        seen += [n for own in range(step, stop) for n in ids_of(pipe, own)[1]]
        state, step = json.loads(json.dumps(pipe.pins() | {"step": stop})), stop
        wanted = {n for n in buckets if n % 100 < limit}
        changed = [f"buckets.batch_size={[rng.choice([4, 8]) for _ in sizes]}", f"data.filter=id % 100 < {limit}"]
        pipe = load(*typed, *changed, path=None).restored(state, accept_changes=True)
    later = [ids_of(pipe, own) for own in range(step, pipe.first_step_of(3))]
    assert all({buckets[n] for n in ids} == {bucket} and wanted >= set(ids) for bucket, ids in later)
    assert [n for own in range(step) for n in ids_of(pipe, own)[1]] == seen
    counts = Counter(seen) + Counter(n for _, ids in later for n in ids)
    assert all(counts[n] == 3 for n in wanted)
    last = pipe.first_step_of(1) - 1
    assert pipe.steps_of(pipe.rows(last)[-1]) == [last]


@pytest.mark.parametrize("is_sorted", [False, True])
def test_buckets_are_spread_evenly_and_differently_in_each_epoch(is_sorted):
    numbers(rows=2000, group_rows=50, **({"size": np.linspace(0, 10, 2000)} if is_sorted else {}))
    pipe = load("loader.batch_size=4", "shuffle.window_rows=100")
    first, second = (pipe.split.order.schedule(epoch).buckets for epoch in (0, 1))
    assert first.tolist() != second.tolist() and first[:9].tolist() == [ids_of(pipe, step)[0] for step in range(9)]
    for bucket, count in Counter(first.tolist()).items():
        assert np.abs(np.cumsum(first == bucket) - np.linspace(0, count, len(first))).max() <= 2 + 0.04 * count


def test_all_buckets_need_a_row_group_at_one_time_and_on_one_node():
    numbers(rows=40_000, group_rows=200)
    pipe = load("loader.batch_size=16", "shuffle.window_rows=2000", "shuffle.lanes=2")
    order = pipe.split.order
    assert order.largest_window_bytes < 0.3 * order.group_bytes.sum()  # of which a window of both lanes has a tenth
    assert sum(len(lane.groups) for lane in order.lanes) < 1.1 * 200
    for rank, step in zip((0, 1) * 20, range(0, pipe.steps_per_epoch, 50), strict=False):
        assert order.groups_of(range(rank, rank + 1), 2)[pipe.batch(step, rank, 2)["id"] // 200].all()


def test_sources_keep_their_weights_and_their_schedule():
    buckets = numbers("a", 300) | numbers("b", 40, 1000, size=np.full(40, 4.0))
    typed = ["data.sources.a={path: a, weight: 1}", "data.sources.b={path: b, weight: {0: 0, 10: 1}}"]
    pipe = load(*typed, "loader.batch_size=8", path=None)
    batches = [ids_of(pipe, step) for step in range(pipe.first_step_of(5))]
    assert all({buckets[n] for n in ids} == {bucket} for bucket, ids in batches)
    assert max(n for _, ids in batches[:10] for n in ids) < 1000
    later = np.array([n for _, ids in batches[10:] for n in ids])
    assert (later >= 1000).mean() == pytest.approx(0.5, abs=0.01)
    assert np.ptp(np.unique(later[later >= 1000], return_counts=True)[1]) <= 1


@pytest.mark.parametrize("lanes", [1, 2])
def test_rows_come_as_their_weights_say(lanes):
    numbers(rows=120)
    weights = pq.read_table("t")["weight"].to_numpy()
    pipe = load("sampling.weight=weight", "loader.batch_size=16", f"shuffle.lanes={lanes}")
    counts = np.bincount(np.concatenate([pipe.rows(step) for step in range(pipe.first_step_of(30))]), minlength=120)
    assert counts / 30 == pytest.approx(weights / weights.mean(), abs=0.35) and not counts[weights == 0].any()


@pytest.mark.parametrize(
    ("by", "in_python"),
    [
        ("language", lambda row: row["language"]),
        ("size >= 5", lambda row: row["size"] >= 5),
        (
            "CASE WHEN size < 1 THEN 'few' ELSE coalesce(language, 'en') END",
            lambda row: "few" if row["size"] < 1 else row["language"] or "en",
        ),
        ("CASE language WHEN 'de' THEN 1.5 END", lambda row: 1.5 if row["language"] == "de" else None),
        ("least(floor(size / 4), 1) + round(0.5)", lambda row: min(row["size"] // 4, 1) + 1),
        ("length(items) + array_length(items)", lambda row: 2 * len(row["items"])),
    ],
)
def test_without_edges_each_value_is_a_bucket(by, in_python):
    numbers(rows=60, language=["en", "de", None] * 20, items=[[], [1]] * 30)
    pipe = load(f"buckets.by={by}", "buckets.edges=[]", "loader.batch_size=8", "data.val_fraction=0.3")
    expected, found = {row["id"]: in_python(row) for row in pq.read_table("t").to_pylist()}, []
    values = [*sorted(set(expected.values()) - {None}), None]
    for split in (pipe, pipe.validation):
        for bucket, ids in (ids_of(split, step) for step in range(split.steps_per_epoch)):
            found += [(n, values[bucket]) for n in ids]
    assert sorted(found) == sorted(expected.items())


def test_a_run_keeps_its_buckets_when_new_files_come():
    numbers(rows=20, language=["en", "fr"] * 10)
    typed = ["buckets.by=language", "buckets.edges=[]", "data.refresh=true", "loader.batch_size=4"]
    found, listed = (load(*typed, *more).loader(workers=1) for more in ([], ["buckets.values=[fr,en,de]"]))
    assert len(list(found)) == len(list(listed)) == 6
    numbers(rows=3, first=100, file=1, language=["de"] * 3)
    with pytest.raises(HeadraceError, match=r"is 'de' in .* not among buckets.values=\['en', 'fr'\]"):
        list(found)
    assert {int(batch["bucket"][0]) for batch in listed if batch["id"][0] >= 100 or not batch["id"][0] % 2} == {1, 2}


def photos(sides=((20, 40), (30, 30), (48, 24)), rows=18):
    """Each has a white disc in its middle."""
    images = []
    for n in range(rows):
        height, width = 3 * np.array(sides[n % len(sides)])
        down, across = np.ogrid[:height, :width]
        disc = (down - height / 2 + 0.5) ** 2 + (across - width / 2 + 0.5) ** 2 < (min(height, width) / 5) ** 2
        images.append(encode(np.repeat(255 * disc[..., None], 3, axis=2).astype(np.uint8), "PNG"))
    write(Path("p/0.parquet").absolute(), {"image": images, "label": [n % 3 for n in range(rows)]}, 5)
    return ["data.path=p", "buckets.by=aspect", "buckets.edges=[0.75,1.5]", "buckets.image_size=[[48,24],32,[24,48]]"]


@pytest.mark.parametrize(
    "more",
    [
        {"augment": "none"},
        {"augment": "none", "snapshot": {"enabled": True}},
        {"augment": "letterbox"},
        {"augment": [v2.Resize(72), v2.CenterCrop(64), v2.Normalize([0.5] * 3, [0.5] * 3)]},
        {"augment": [v2.RandomResizedCrop(64, scale=(0.8, 1), ratio=(1, 1))], "val_augment": [v2.Resize((80, 80))]},
        {"task": "raw", "data": {"keep": ["label"]}, "fields": {"image": fields.Image(augment=[v2.Resize((9, 9))])}},
    ],
    ids=["cover", "snapshot", "letterbox", "crop", "random crop", "a field's own"],
)
def test_aspect_buckets_have_their_own_sizes_and_stretch_nothing(more, jobs_here):
    pipe = headrace.load(*photos(), "buckets.batch_size=[2,4,6]", "data.val_fraction=0.3", **more)
    for split in (pipe, pipe.validation):
        for batch in split.loader(workers=1, normalize=False):
            bucket, discs = int(batch["bucket"][0]), batch["image"][..., 0] > 200
            assert discs.shape[1:] == [(48, 24), (32, 32), (24, 48)][bucket] and (batch["label"] == 2 - bucket).all()
            assert (discs.any(1).sum(1) - discs.any(2).sum(1)).abs().max() <= 1 and discs.any()


def test_aspect_is_that_of_the_upright_image_and_a_bad_one_is_a_bad_row(jobs_here):
    exif, turned = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(pixels(0, 20, 40)).save(turned, "JPEG", exif=exif)
    images = [turned.getvalue(), encode(pixels(0, 20, 40)), encode(pixels(0, 30, 40)), b"no image"]
    write(Path("p/0.parquet").absolute(), {"image": images, "label": [0, 1, 2, 0]})
    typed = ["data.path=p", "buckets.by=aspect", f"buckets.edges=[1,{4 / 3},2]", "data.max_bad_rows=1", "image_size=8"]
    loader = headrace.load(*typed).loader(workers=1)
    assert {int(batch["bucket"][0]): batch["label"].tolist() for batch in loader} == {0: [0, 0], 2: [2], 3: [1]}
    assert len(loader.bad_rows) == 1


@pytest.mark.parametrize("more", [["batch_mix.mixup=1"], ["loader.decode=device"], ["task=contrastive"]])
def test_the_loader_gives_floats_of_each_size_on_two_ranks(more, jobs_here):
    pipe = headrace.load(*photos(), "loader.batch_size=4", "image_size=32", *more)
    ranks = [list(pipe.loader(workers=1, rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(n for own in ranks for batch in own for n in batch["row_id"][batch["valid"]].tolist()) == [*range(18)]
    for first, second in zip(*ranks, strict=True):
        images = [batch.get("image", batch.get("view_1")) for batch in (first, second)]
        assert images[0].dtype == torch.float32
        assert images[0].shape[2:] == images[1].shape[2:] == [(48, 24), (32, 32), (24, 48)][first["bucket"][0]]


def test_a_lanczos_resize_gives_pillows_pixels_in_a_bucket(jobs_here):
    write(Path("p/0.parquet").absolute(), {"image": [content := encode(pixels(0, 60, 100), "PNG")], "label": [0]})
    typed = ["data.path=p", "buckets.by=aspect", "buckets.image_size=[[12,16]]", "loader.batch_size=1"]
    pipe = headrace.load(*typed, augment=[v2.Resize(8, Image.LANCZOS), v2.CenterCrop(8)])
    expected = Image.open(io.BytesIO(content)).resize((20, 12), Image.LANCZOS).crop((2, 0, 18, 12))
    assert np.array_equal(pipe.batch(0)["image"][0], expected)


def texts():
    lengths = np.random.default_rng(0).integers(1, 30, 90)
    write(Path("w/0.parquet").absolute(), {"text": [[5] * n for n in lengths], "label": lengths % 2}, 10)
    return ["task=text", "data.path=w", "text.vocab_size=9", "text.max_length=32", "loader.batch_size=8"], lengths


def test_text_bucket_is_buckets_by_text_without_edges():
    typed, _ = texts()
    old, new = (
        headrace.load(*typed, "text.bucket=true"),
        headrace.load(*typed, "buckets.by=text", "loader.drop_last=true"),
    )
    assert all(np.array_equal(old.batch(step)["row_id"], new.batch(step)["row_id"]) for step in range(25))


@pytest.mark.parametrize(("lanes", "window_rows"), [(1, 1000), (4, 1000), (8, 1000), (2, 30)])
def test_a_sort_by_length_gives_every_row_once_and_the_longest_to_the_short_batch(lanes, window_rows):
    typed, lengths = texts()
    typed += ["buckets.by=text", f"shuffle.lanes={lanes}", f"shuffle.window_rows={window_rows}"]
    pipe = headrace.load(*typed)
    batches = [pipe.rows(step) for step in range(12)]
    assert sorted(np.concatenate(batches)) == [*range(90)] and (lanes > 1 or lengths[batches[-1]].tolist() == [29, 29])
    rest = headrace.load(*typed, "loader.batch_size=16").restored(pipe.pins() | {"step": 7}, accept_changes=True)
    assert sorted(np.concatenate([rest.rows(step) for step in range(rest.first_step_of(1))])) == [*range(90)]


def test_a_text_keeps_its_bucket_when_max_length_changes(jobs_here):
    typed, lengths = texts()
    pipe = headrace.load(*typed, "buckets.by=text", "buckets.edges=[10,20]", "text.max_length={0: 8, 4: 32}")
    batches = [pipe.batch(step) for step in range(pipe.steps_per_epoch)]
    found = sorted((int(n), int(batch["bucket"][0])) for batch in batches for n in batch["row_id"][batch["valid"]])
    assert found == list(enumerate(np.digitize(lengths, [10, 20]).tolist()))


@pytest.mark.parametrize("edges", [[], [10, 20]])
def test_describe_shows_the_buckets_and_the_padding_that_batches_have(edges, jobs_here):
    typed = [*texts()[0], "buckets.by=text", f"buckets.edges={edges}"]
    masks = [batch["attention_mask"] for batch in headrace.load(*typed).loader(workers=1)]
    padding = 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)
    report = "\n".join(describe(load_settings(typed)))
    assert f"Padding: {padding:.1%} of a global batch, against " in report and f"Epoch: {len(masks)} steps" in report
    assert ("  1, 10 to under 20: " in report) == bool(edges)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("buckets.edges=[3,3]", "must ascend"),
        ("buckets.by=null", "buckets.edges has no effect without buckets.by"),
        ("buckets.by=sise", "buckets.by=sise"),
        ("buckets.by=size +", "is not an SQL expression"),
        ("buckets.by=1 + 1", "reads no column"),
        ("buckets.by=gaps", "is null for row 1 of"),
        ("buckets.by=name", "gives text, which cannot be compared"),
        ("buckets.by=id; buckets.edges=[]", "has over 1,000 values"),
        ("buckets.batch_size=[4,4]", "has 2 entries, but buckets.by=size makes 4 buckets: under 3, 3 to under 6"),
        ("buckets.batch_size=[4,4,6,4]; shuffle.lanes=4", "buckets.batch_size=6 does not divide"),
        ("buckets.image_size=[8,8,8,8]", "decodes no images"),
        ("loader.drop_last=true; loader.batch_size=128", "Bucket 3 has .* would drop them in every epoch"),
        ("data.keep=[bucket]", "a batch has a bucket of its own"),
        ("fields.bucket={_target_: headrace.fields.Numbers, column: size}", "makes an array named bucket"),
    ],
)
def test_a_mistake_is_named(typed, message):
    columns = {"id": range(1200), "size": np.arange(1200) % 101 / 10, "gaps": [1.0, np.nan] * 600, "name": ["a"] * 1200}
    write(Path("t/0.parquet").absolute(), columns, 600)
    with pytest.raises(HeadraceError, match=message):
        load(*typed.split("; "))


def test_a_resume_keeps_the_buckets_and_every_size_must_divide_among_the_ranks():
    numbers()
    pipe = load("buckets.batch_size=[4,8,6,8]")
    with pytest.raises(HeadraceError, match=r"buckets.batch_size=\[4, 8, 6, 8\] divides among 4 ranks"):
        pipe.loader(rank=0, world_size=4)
    with pytest.raises(HeadraceError, match=r"cannot change buckets\.edges"):
        load("buckets.edges=[1,2,3]", "buckets.batch_size=[4,8,6,8]").restored(
            pipe.pins() | {"step": 1}, accept_changes=True
        )


def test_sounds_and_videos_are_bucketed_by_their_seconds(jobs_here):
    sounds = [sound(wave(n, length), 8000) for n, length in enumerate([2000, 4000, 3999, 9000])]
    videos = [video(moving(0, count), rotation=turn) for count, turn in [(3, 0), (40, 90), (4, 90), (50, 0)]]
    write(Path("m/0.parquet").absolute(), {"audio": sounds, "video": videos})
    chosen = {"audio": fields.Audio(16_000), "video": fields.Video(2, augment=[v2.Resize((8, 8))])}
    for by, edge, expected in [("audio", 0.5, [0, 1, 0, 1]), ("video", 1, [0, 1, 0, 1]), ("aspect", 1, [1, 0, 0, 1])]:
        pipe = headrace.load(
            "data.path=m", buckets={"by": by, "edges": [edge]}, loader={"batch_size": 2}, fields=chosen
        )
        found = [
            pair for batch in map(pipe.batch, (0, 1)) for pair in zip(batch["row_id"], batch["bucket"], strict=True)
        ]
        assert sorted(found) == list(enumerate(expected))
    pipe = headrace.load("data.path=m", "buckets.by=audio", "loader.batch_size=2", fields=chosen)
    assert sorted(pipe.batch(step)["audio"].shape[1] for step in (0, 1)) == [7998, 18_000]


def buckets_of(pipe):
    """The bucket of each row that has an `id`, by that."""
    batches = (ids_of(pipe, step) for step in steps_of_epoch(pipe, 0))
    return [bucket for _, bucket in sorted((n, bucket) for bucket, ids in batches for n in ids)]


@pytest.mark.parametrize(
    ("by", "edge"),
    [("time", "2021-01-01T00:00"), ("day", "2021-01-01 00:00:00"), ("zoned", "2021-01-01T01:00+01:00"), ("span", 10)],
)
def test_times_are_cut_as_times_and_not_as_text(by, edge):
    times = [datetime.datetime(2021, 1, 1) + datetime.timedelta(hours=n) for n in (-1, 0, 1)]
    columns = {"time": times, "day": [own.date() for own in times], "span": np.array([9, 10, 100], "m8[s]")}
    numbers(rows=3, zoned=[own.replace(tzinfo=datetime.UTC) for own in times], **columns)
    assert buckets_of(load(f"buckets.by={by}", f"buckets.edges=[{edge!r}]")) == [0, 1, 1]


def test_a_snapshot_leaves_every_row_in_its_bucket(jobs_here):
    images = [encode(pixels(0, *sides)) for sides in [(90, 160), (60, 80), (99, 100), (100, 99)]]
    words = [" ".join([WORDS[5]] * count) for count in (25, 12, 3, 30)]
    write(Path("t/0.parquet").absolute(), {"id": range(4), "image": images, "text": words, "label": [0, 1] * 2})
    save_tokenizer(Path("words").absolute())
    typed = ["snapshot.enabled=true", "snapshot.spread=true"]
    aspects = ["buckets.by=aspect", f"buckets.edges=[1,{4 / 3},{16 / 9}]", "image_size=8", "snapshot.size=25"]
    assert buckets_of(load(*typed, "task=classify", *aspects)) == [3, 2, 1, 0]
    lengths = ["buckets.by=text", "buckets.edges=[10,20]", "text.tokenizer=words", "text.max_length=8"]
    assert buckets_of(load(*typed, "task=text", *lengths)) == [2, 1, 0, 2]


def test_a_changed_file_is_measured_again_and_stops_a_resume_within_an_epoch(jobs_here):
    write(
        Path("t/0.parquet").absolute(), {"id": range(4), "image": [f"{n}.png" for n in range(4)], "label": [0, 1] * 2}
    )
    for n in range(4):
        Path(f"t/{n}.png").write_bytes(encode(pixels(n, 20, 10), "PNG"))
    typed = ["task=classify", "buckets.by=aspect", "buckets.edges=[1]", "image_size=8", "loader.batch_size=2"]
    state = json.loads(json.dumps(load(*typed).pins()))
    Path("t/0.png").write_bytes(encode(pixels(0, 30, 10), "PNG"))
    assert not load(*typed).restored(state | {"step": 1}).timeline.is_steered
    Path("t/1.png").write_bytes(encode(pixels(1, 10, 30), "PNG"))
    pipe = load(*typed)
    assert buckets_of(pipe) == [0, 1, 0, 0]
    for accept_changes in (False, True):
        with pytest.raises(HeadraceError, match="puts them in other buckets"):
            pipe.restored(state | {"step": 1}, accept_changes=accept_changes)
    for own in (state | {"step": 2}, pipe.restored(state | {"step": 2}).pins() | {"step": 3}):
        resumed = pipe.restored(own)
        assert sorted(n for step in steps_of_epoch(resumed, 1) for n in ids_of(resumed, step)[1]) == [*range(4)]


def test_a_row_of_the_same_bucket_stands_in_for_padding():
    numbers(rows=7, size=np.array([1, 4, 7, 1, 4, 7, 7]))
    pipe = load("data.keep=[size]", "loader.batch_size=4", map=lambda row: {"ones": np.ones(row["size"])})
    for batch in (pipe.batch(step, rank, 2) for step in range(6) for rank in range(2)):
        assert batch["ones"].shape == (2, [1, 4, 7][batch["bucket"][0]])


@pytest.mark.parametrize(("edges", "expected"), [([0.5], [1, 1]), ([], [0, 0])])
def test_a_bad_row_needs_no_bucket_that_has_a_good_one(edges, expected, jobs_here):
    images = [encode(pixels(0)), b"no image", encode(pixels(1))]
    write(Path("t/0.parquet").absolute(), {"id": range(3), "image": images, "label": [0, 1, 1]})
    pipe = load("task=classify", "buckets.by=aspect", f"buckets.edges={edges}", "data.max_bad_rows=2", "image_size=8")
    found = {n: bucket for bucket, ids in (ids_of(pipe, step) for step in steps_of_epoch(pipe, 0)) for n in ids}
    assert found == dict(zip((0, 2), expected, strict=True)) and len(pipe.bad_row_log.bad_rows) == 1


@pytest.mark.parametrize(
    "augment",
    [
        [albumentations.LongestMaxSize(8), albumentations.PadIfNeeded(8, 8)],
        [v2.ScaleJitter((8, 8), (1, 1)), v2.RandomCrop(8, pad_if_needed=True)],
        [v2.Resize(8, Image.LANCZOS), v2.CenterCrop(8)],
        [v2.RandomChoice([v2.Resize((8, 8)), v2.Resize((9, 9))]), v2.CenterCrop(8)],
        [
            albumentations.OneOf([albumentations.SmallestMaxSize(8, interpolation=4)], 1),
            albumentations.CenterCrop(8, 8),
        ],
        [v2.RandomShortestSize([4], 8), v2.RandomCrop(8, pad_if_needed=True)],
    ],
)
def test_transform_objects_fill_each_buckets_frame(augment, jobs_here):
    pipe = headrace.load(*photos(sides=((20, 40), (40, 20)), rows=4), "loader.batch_size=2", augment=augment)
    for batch in map(pipe.batch, range(2)):
        discs = batch["image"][..., 0] > 127
        assert np.abs(np.r_[discs.any(1).sum(1), discs.any(2).sum(1)] - 0.4 * 24).max() < 1.5
