"""tf.data on TFRecords, autotuned: a fused decode and crop, and other steps a batch at a time."""

from pathlib import Path

import tensorflow as tf

from benchmarks.loaders.common import buffer_rows, files, records
from benchmarks.workloads import CUTOUT

_FEATURES = {"data": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
_PARALLEL = {"num_parallel_calls": tf.data.AUTOTUNE}


def convert(case):
    for number, file in enumerate(files(case)):
        with tf.io.TFRecordWriter(f"{case.copy}/{number}.tfrecord") as writer:
            for data, label in records(case, file):
                example = tf.train.Example()
                example.features.feature["data"].bytes_list.value.append(data)
                example.features.feature["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())


def _tokens(records):
    rows = tf.io.parse_example(records, _FEATURES)
    return {"input_ids": tf.io.decode_raw(rows["data"], tf.int32), "label": rows["label"]}


def _crop(record, size):
    row = tf.io.parse_single_example(record, _FEATURES)
    corner, extent, _ = tf.image.sample_distorted_bounding_box(
        tf.io.extract_jpeg_shape(row["data"]),
        tf.zeros([1, 0, 4]),
        min_object_covered=0,
        area_range=(0.08, 1),
        use_image_if_no_bounding_boxes=True,
    )
    window = tf.concat([corner[:2], extent[:2]], 0)
    image = tf.io.decode_and_crop_jpeg(row["data"], window, channels=3, dct_method="INTEGER_ACCURATE")
    image = tf.cast(tf.image.resize(image, [size, size]), tf.uint8)
    return {"image": tf.image.random_flip_left_right(image), "label": row["label"]}


def _decode(record):
    row = tf.io.parse_single_example(record, _FEATURES)
    return {"image": tf.io.decode_jpeg(row["data"], channels=3, dct_method="INTEGER_ACCURATE"), "label": row["label"]}


def _flip_and_cut(batch, size):
    images = tf.image.random_flip_left_right(batch["image"])
    offsets = tf.range(size) - tf.random.uniform([2, len(images), 1], 0, size - CUTOUT + 1, tf.int32)
    outside = (offsets < 0) | (offsets >= CUTOUT)
    kept = outside[0][:, :, None, None] | outside[1][:, None, :, None]
    return batch | {"image": images * tf.cast(kept, tf.uint8)}


def batches(case, rank):
    kind, size = case.workload.kind, case.workload.size
    shards = tf.data.Dataset.list_files(str(Path(case.copy, "*.tfrecord"))).repeat()
    rows = shards.interleave(tf.data.TFRecordDataset).shuffle(buffer_rows(case))
    if kind == "tokens":
        made = rows.batch(case.batch_size, True).map(_tokens, **_PARALLEL)
    elif kind == "crop":
        made = rows.map(lambda record: _crop(record, size), **_PARALLEL).batch(case.batch_size, True)
    else:
        made = rows.map(_decode, **_PARALLEL).batch(case.batch_size, True)
        made = made.map(lambda batch: _flip_and_cut(batch, size), **_PARALLEL)
    return made.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()
