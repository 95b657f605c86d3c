"""Compares the order of packed sequences with a shuffle of all of them: documents in a batch, and a model's perplexity.

The documents are files of Python's standard library, with a token for each byte. They fit in one default window.
A small transformer trains for one epoch on each order, from the same weights, and is scored on held-out files.
"""

import argparse
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import headrace

_WIDTH, _BATCH_SIZE, _EOS = 64, 32, 256
_GROUP_ROWS, _WINDOWS = 4, 4
_NAMES = ("input_ids", "position_ids", "labels")


def write_tables(folder):
    """Every tenth file is for training, and the start of every fortieth for scoring."""
    paths = [path for path in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "site-packages" not in path.parts]
    files = [np.frombuffer(path.read_bytes(), np.uint8) for path in sorted(paths) if "test" not in path.parts]
    for name, own in {"train": files[::10], "val": [file[:8192] for file in files[1::40]]}.items():
        pq.write_table(pa.table({"text": pa.array(own, pa.list_(pa.int16()))}), folder / f"{name}.parquet", _GROUP_ROWS)
    return len(files[::10])


def sequences(folder, table, *overrides):
    shape = [f"text.max_length={_WIDTH}", f"loader.batch_size={_BATCH_SIZE}", f"text.eos_id={_EOS}"]
    pipe = headrace.load("task=clm", f"data.path={folder}/{table}.parquet", f"cache.dir={folder}", *shape, *overrides)
    batches = [pipe.batch(step) for step in range(pipe.steps_per_epoch)]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in (*_NAMES, "row_id")}


def batches_of(arrays):
    return zip(*(torch.from_numpy(arrays[name]).split(_BATCH_SIZE) for name in _NAMES), strict=True)


def perplexity(train, val, seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": _EOS + 1, "n_positions": _WIDTH, "n_embd": 64, "n_layer": 1, "n_head": 2}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=_EOS, eos_token_id=_EOS, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, len(train["row_id"]) // _BATCH_SIZE, pct_start=0.1)

    def loss(batch):
        return model(**dict(zip(_NAMES, batch, strict=True))).loss

    for batch in batches_of(train):
        loss(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return torch.stack([loss(batch) for batch in batches_of(val)]).mean().exp().item()


def documents_in_a_batch(arrays):
    """Counts the documents in which its sequences begin."""
    return np.mean([len(set(own)) for own in arrays["row_id"].reshape(-1, _BATCH_SIZE).tolist()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    results = {}
    with tempfile.TemporaryDirectory() as name:
        rows = write_tables(folder := Path(name))
        val = sequences(folder, "val")
        for seed in range(parser.parse_args().seeds):
            windows = [f"seed={seed}", f"shuffle.window_rows={-(-rows // _WINDOWS)}"]
            own = sequences(folder, "train", *windows)
            order = np.random.default_rng(seed).permutation(len(own["row_id"]))
            orders = {
                "a shuffle of all sequences": {name: array[order] for name, array in own.items()},
                "Headrace, one window": sequences(folder, "train", f"seed={seed}"),
                f"Headrace, {_WINDOWS} windows": own,
                "shuffle.sequences=false": sequences(folder, "train", f"seed={seed}", "shuffle.sequences=false"),
            }
            for label, train in orders.items():
                results.setdefault(label, []).append((documents_in_a_batch(train), perplexity(train, val, seed)))
    print(f"{rows} documents, {own['labels'].size:,} tokens\n")
    print("| order | documents in a batch | perplexity |\n|---|---|---|")
    for label, figures in results.items():
        documents, scores = np.array(figures).T
        print(f"| {label} | {documents.mean():.1f} | {scores.mean():.2f} ({scores.min():.2f}–{scores.max():.2f}) |")


if __name__ == "__main__":
    main()
