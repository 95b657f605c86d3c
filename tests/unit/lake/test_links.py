from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from headrace.errors import HeadraceError
from tests.support.tables import column, raw, write


def linked(folder):
    Path("links").mkdir()
    for file in folder.glob("*.parquet"):
        Path("links", file.name).symlink_to(file)
    return "links"


def test_links_to_plain_files_are_followed(tmp_path):
    write(tmp_path / "0.parquet", {"id": [1]})
    assert column(linked(tmp_path), "id") == [1]


def test_links_to_the_files_of_a_logged_table_do_not_bring_back_its_deleted_rows(tmp_path):
    for ids in ([1], [2]):
        write_deltalake(tmp_path, pa.table({"id": ids}), mode="overwrite")
    with pytest.raises(HeadraceError, match="through a link, into the Delta table"):
        raw(linked(tmp_path), "[id]")
