"""Parquet files that are damaged or encrypted, and the checksums of those that Headrace writes."""

import base64
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.parquet import encryption

from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.lake.storage import Storage
from headrace.lake.writing import to_parquet
from headrace.pipeline.indexing import index_tables
from tests.support.tables import column, raw, snapshot, write


def test_no_flipped_bit_of_a_footer_ends_the_process_or_gives_a_traceback(tmp_path):
    path = write(tmp_path / "t.parquet", {"name": ["abc", "d"] * 8, "id": range(16)}, store_schema=False)
    sound, refused = path.read_bytes(), 0
    typed = [f"data.path={path}", "task=raw", "data.keep=[name,id]", "data.filter=id >= 0", "cache.disk_bytes=0"]
    settings = load_settings(typed)
    for place in range(len(sound) - 8 - int.from_bytes(sound[-8:-4], "little"), len(sound)):
        for bit in (2, 32):
            path.write_bytes(sound[:place] + bytes([sound[place] ^ bit]) + sound[place + 1 :])
            try:
                index_tables(settings, Storage(settings.storage, settings.cache))
            except HeadraceError as error:
                refused += 1
                assert "t.parquet" in str(error) or "data.filter" in str(error)
    assert refused > 100


@pytest.mark.parametrize("plaintext_footer", [True, False])
def test_an_encrypted_column_is_named_as_such(tmp_path, plaintext_footer):
    class Vault(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    config = encryption.EncryptionConfiguration("a", column_keys={"b": ["pay"]}, plaintext_footer=plaintext_footer)
    factory = encryption.CryptoFactory(lambda _: Vault())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), config)
    path = write(tmp_path / "t.parquet", {"id": [1], "pay": [2]}, encryption_properties=properties)
    with pytest.raises(HeadraceError, match=r"t\.parquet: .*is encrypted"):
        raw(path, "[pay]")
    assert not plaintext_footer or column(path, "id") == [1]


def test_checksums_show_damage_and_leave_the_row_groups_sizes_as_they_were(tmp_path):
    table = pa.table({"blob": pa.array([os.urandom(500) for _ in range(9)], pa.large_binary()), "n": range(9)})
    content = bytearray(to_parquet(table.schema, [table[:4], table[4:]]))
    (path := tmp_path / "t.parquet").write_bytes(content)
    options = {"use_dictionary": ["n"], "write_statistics": ["n"], "compression": {"blob": "none", "n": "zstd"}}
    with pq.ParquetWriter(tmp_path / "plain.parquet", table.schema, **options) as writer:
        writer.write_table(table[:4])
        writer.write_table(table[4:])
    sizes = [
        raw(tmp_path / name, "[blob,n]").split.order.group_bytes.tolist() for name in ("t.parquet", "plain.parquet")
    ]
    assert sizes[0] == sizes[1]
    content[1000] ^= 1
    path.write_bytes(content)
    with pytest.raises(HeadraceError, match=r"t\.parquet: .*checksum.*damaged"):
        column(path, "blob")


def test_a_snapshots_damaged_part_is_named_and_built_again_once_removed(table, tmp_path, jobs_here):
    before = snapshot(table, "snapshot.format=raw").batch(0)["image"]
    for part in (parts := list(tmp_path.cwd().glob("snapshots/*/part-*"))):
        content = bytearray(part.read_bytes())
        content[2000] ^= 1
        part.write_bytes(content)
    with pytest.raises(HeadraceError, match=r"part-\d+\.parquet.*built again if you remove it"):
        snapshot(table, "snapshot.format=raw").batch(0)
    for part in parts:
        part.unlink()
    assert np.array_equal(snapshot(table, "snapshot.format=raw").batch(0)["image"], before)
