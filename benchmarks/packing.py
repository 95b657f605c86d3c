"""Times packing documents into 2,048-token sequences through the loader, beside its peers.

The text is Python's standard library, cut into documents of a web page's length. Each reader is timed in a new process,
over whole epochs, from its first read to its last batch. Tokens are counted beforehand, which keeps the text's ids,
and that is timed apart.
"""

import json
import os
import shutil
import sys
import sysconfig
import time
from itertools import chain
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import environments
from benchmarks.commands import answer, ask, parser_with_inputs

_WIDTH, _BATCH_SIZE, _EPOCHS = 2048, 32, 3
_FILES, _GROUP_ROWS, _TEXT_BYTES, _COPIES_OF_IDS = 8, 1000, 24 * 2**20, 8
_CORES = len(os.sched_getaffinity(0))


def write_tables(folder, tokenizer):
    sources = sorted(
        path for path in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "site-packages" not in path.parts
    )
    text = "".join(path.read_text(errors="replace") for path in sources)[:_TEXT_BYTES]
    ends = np.cumsum(np.random.default_rng(0).lognormal(7, 1, len(text) // 1000).astype(int) + 1)
    texts = [text[start:end] for start, end in zip([0, *ends], ends[ends < len(text)], strict=False)]
    lists = [encoding.ids for encoding in tokenizer.backend_tokenizer.encode_batch_fast(texts)] * _COPIES_OF_IDS
    for name, column in {"text": pa.array(texts), "ids": pa.array(lists, pa.list_(pa.int32()))}.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number, rows in enumerate(np.array_split(np.arange(len(column)), _FILES)):
            pq.write_table(pa.table({"text": column.take(rows)}), folder / name / f"{number}.parquet", _GROUP_ROWS)
    ids = np.fromiter(chain.from_iterable([*own, tokenizer.eos_token_id] for own in lists), np.uint16)
    ids[: len(ids) // _WIDTH * _WIDTH].tofile(folder / "packed.bin")
    (folder / "about.json").write_text(json.dumps({"eos_id": tokenizer.eos_token_id, "size": len(tokenizer)}))


def headrace_settings(folder, table, tokenizer):
    about = json.loads((folder / "about.json").read_text())
    ids = [f"text.eos_id={about['eos_id']}", f"text.vocab_size={about['size']}"]
    shape = [f"text.max_length={_WIDTH}", f"loader.batch_size={_BATCH_SIZE}", f"cache.dir={folder}/cache"]
    return [
        f"data.path={folder / table}",
        "task=clm",
        *shape,
        *(ids if table == "ids" else [f"text.tokenizer={tokenizer}"]),
    ]


def with_labels_and_positions(ids, eos_id):
    """What a model needs in order to keep the documents of these pre-packed sequences apart."""
    import torch

    places = torch.arange(ids.shape[1]).expand_as(ids)
    is_first = torch.nn.functional.pad(ids[:, :-1] == eos_id, (1, 0), value=True)
    positions = places - (places * is_first).cummax(dim=1).values
    return {"input_ids": ids, "labels": ids.masked_fill(is_first, -100), "position_ids": positions}


class MemoryMap:
    def __init__(self, folder, *, ids_only):
        self.sequences = np.memmap(folder / "packed.bin", np.uint16, "r").reshape(-1, _WIDTH)
        self.eos_id, self.ids_only = json.loads((folder / "about.json").read_text())["eos_id"], ids_only

    def __len__(self):
        return len(self.sequences)

    def __getitems__(self, numbers):
        import torch

        ids = torch.from_numpy(np.asarray(self.sequences[numbers]).astype(np.int64))
        return {"input_ids": ids} if self.ids_only else with_labels_and_positions(ids, self.eos_id)


def as_it_is(batch):
    return batch


def streamed(folder):
    """The recipe of transformers' own language-modelling example: join a batch of documents, and cut it."""
    from datasets import load_dataset

    eos_id = json.loads((folder / "about.json").read_text())["eos_id"]

    def pack(batch):
        ids = np.concatenate([part for own in batch["text"] for part in (own, [eos_id])])
        return {"input_ids": ids[: len(ids) // _WIDTH * _WIDTH].reshape(-1, _WIDTH)}

    rows = load_dataset("parquet", data_files=str(folder / "ids/*.parquet"), split="train", streaming=True)
    rows = rows.shuffle(seed=0, buffer_size=10_000, max_buffer_input_shards=1).with_format("numpy")
    return rows.map(pack, batched=True, remove_columns="text").with_format("torch")


def batches_of(reader, folder, tokenizer):
    from torch.utils.data import DataLoader

    name, _, workers = reader.partition(" with workers=")
    options = {"num_workers": int(workers or 0), "persistent_workers": workers not in ("", "0"), "drop_last": True}
    if name.startswith("memory map"):
        dataset = MemoryMap(folder, ids_only=name.endswith("ids only"))
        return DataLoader(dataset, _BATCH_SIZE, shuffle=True, collate_fn=as_it_is, **options)
    if name == "Hugging Face streaming":
        return DataLoader(streamed(folder), _BATCH_SIZE, **options)
    import headrace

    name, *overrides = name.split(", ")
    return headrace.load(*headrace_settings(folder, name.rpartition(" ")[2], tokenizer), *overrides).loader()


def tokens_per_second(reader, folder, tokenizer):
    folder = Path(folder)
    if reader == "the tokenizer alone":
        from transformers import AutoTokenizer

        encode = AutoTokenizer.from_pretrained(tokenizer).backend_tokenizer.encode_batch_fast
        texts, began = pq.read_table(folder / "text")["text"].to_pylist() * _EPOCHS, time.perf_counter()
        chunks = (texts[start : start + _GROUP_ROWS] for start in range(0, len(texts), _GROUP_ROWS))
        return sum(len(encoding) for chunk in chunks for encoding in encode(chunk)) / (time.perf_counter() - began)
    if reader.startswith("counting"):
        import transformers

        import headrace
        from headrace.pipeline.accounts import of_packing

        transformers.AutoTokenizer.from_pretrained(tokenizer)  # its imports take seconds
        shutil.rmtree(folder / "cache", ignore_errors=True)
        began = time.perf_counter()
        pipe = headrace.load(*headrace_settings(folder, reader.rpartition(" ")[2], tokenizer))
        return of_packing(pipe.split)["tokens"] / (time.perf_counter() - began)
    batches, began = batches_of(reader, folder, tokenizer), time.perf_counter()
    epochs = 1 if reader.startswith("Hugging") else _EPOCHS  # it caches nothing, so its epochs are alike
    return sum(batch["input_ids"].numel() for _ in range(epochs) for batch in batches) / (time.perf_counter() - began)


def main():
    parser = parser_with_inputs(__doc__, photos=False)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2")
    args = parser.parse_args()
    if not ((folder := Path(args.scratch) / "packing") / "about.json").exists():
        from transformers import AutoTokenizer

        write_tables(folder, AutoTokenizer.from_pretrained(args.tokenizer))
    peers = ["Hugging Face streaming", "memory map", "memory map, ids only"]
    readers = [
        "counting ids",
        "the loader on ids",
        "the loader on ids, shuffle.sequences=false",
        *(f"{peer} with workers={n}" for peer in peers for n in (0, _CORES)),
    ]
    rates = {reader: [] for reader in [*readers, "counting text", "the loader on text", "the tokenizer alone"]}
    for _ in range(args.rounds):
        for reader, own in rates.items():
            python = environments.python("huggingface") if reader.startswith("Hugging") else sys.executable
            own.append(ask(__spec__.name, "time", reader, str(folder), args.tokenizer, python=python)["rate"] / 1e6)
    print("| reader | million tokens/s | the loader's ratio to it |\n|---|---|---|")
    for reader, own in rates.items():
        ours = rates["the loader on text" if "text" in reader or "tokenizer" in reader else "the loader on ids"]
        print(f"| {reader} | {median(own):.3g} ({min(own):.3g}–{max(own):.3g}) | {median(ours) / median(own):.2f} |")


if __name__ == "__main__":
    answer({"rate": tokens_per_second(*sys.argv[2:])}) if sys.argv[1:2] == ["time"] else main()
