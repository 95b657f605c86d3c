"""That the benchmark's loaders do the same work, and that its report says what was measured. Nothing here is timed."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import functions, report, speed
from benchmarks.loaders import common
from benchmarks.tables import write_table
from benchmarks.workloads import WORKLOADS, default_case
from headrace import load
from tests.support.tables import encode


def white_table(folder, name, side, **columns):
    image = encode(np.full((side, side, 3), 255, np.uint8), "PNG")
    return write_table(folder / name, replace(WORKLOADS[name], group_rows=20), {"image": [image], **columns}, rows=200)


@pytest.mark.parametrize("name", ["thumbnails", "random", "cifar10"])
def test_we_and_the_peers_cut_out_eight_pixels(name, tmp_path):
    size = WORKLOADS[name].size
    case = replace(default_case(name, white_table(tmp_path, name, size)), batch_size=16)
    rows = common.InMemory(case)
    theirs = common.collate(case, [common.sample(case, rows[row]) for row in range(16)])
    for images in (load(*case.headrace_settings()).batch(0)["image"], theirs["image"]):
        assert images.shape == (16, size, size, 3)
        assert set((images == 0).all(axis=3).sum(axis=(1, 2))) == {64}


def test_we_and_the_peers_crop_coco_to_64_and_keep_every_box(tmp_path):
    table = white_table(tmp_path, "coco", 100, boxes=[[[10.0, 20, 30, 40], [50, 50, 20, 20]]], label=[[3, 7]])
    case = default_case("coco", table)
    rows = common.InMemory(case)
    theirs = common.collate(case, [common.sample(case, rows[row]) for row in range(64)])
    for batch in (load(*case.headrace_settings()).batch(0), theirs):
        assert batch["image"].shape == (64, 64, 64, 3)
        assert batch["box_labels"].tolist() == [[3, 7]] * 64


def test_we_and_the_peers_keep_the_same_two_classes(tmp_path):
    table = white_table(tmp_path, "random", 16, label=list(range(20)))
    case = replace(default_case("random", table), batch_size=16, classes=WORKLOADS["random"].two_classes)
    assert load(*case.headrace_settings()).num_rows == len(common.InMemory(case)) == 20


@pytest.mark.parametrize("name", ["DataLoader", "map", "fields.Image"])
def test_every_way_to_run_a_function_gives_normalised_floats(name, tmp_path):
    images = next(iter(functions.loader_of(name, white_table(tmp_path, "photos", 40), batch_size=2)))["image"].numpy()
    assert (images.shape, images.dtype) == ((2, 3, 224, 224), np.float32)
    assert np.allclose(images.transpose(0, 2, 3, 1), (1 - np.array(common.MEAN)) / common.STD, atol=1e-5)


def test_the_grid_has_every_combination():
    counts = {name: len(set(speed.variants(workload, grid=True))) for name, workload in WORKLOADS.items()}
    assert [counts[name] for name in ("random", "cifar10", "coco", "photos")] == [48, 48, 24, 1]


def test_the_report_compares_with_the_fastest_peer_and_lists_failures(tmp_path):
    def result(loader, rate):
        figures = {"samples_per_second": rate, "first_batch_seconds": 2, "peak_bytes": 2**30}
        return {"case": "catalogue, batch 100", "loader": loader, "batch_size": 100} | figures

    results = [result("headrace", rate) for rate in (900, 1000, 5000)] + [result("stock", 200), result("tuned", 500)]
    results += [result("bare", 2000), result("ffcv", 0) | {"failure": "No module named 'ffcv'"}]
    report.save_results(results, tmp_path)
    report.write(tmp_path)
    table = (tmp_path / "table.md").read_text()
    assert "| Headrace on Ray | 1,000 | 900–5,000 | 2.00 |  | 2.0 s | 1.0 GiB | 100 s |" in table
    assert "FFCV failed on catalogue, batch 100: No module named 'ffcv'" in table
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.release
def test_loaders_are_measured_in_processes_of_their_own(tmp_path):
    case = replace(default_case("thumbnails", white_table(tmp_path, "thumbnails", 32), 0.1), batch_size=16)
    results = list(speed.compare(case, ["tuned", "stock"], 1, tmp_path, None))
    assert [result.get("failure") for result in results] == [None, None]
    assert all(result["samples_per_second"] > 0 for result in results)


@pytest.mark.slow
def test_the_bare_processes_still_fit_the_batch_builder(tmp_path):
    workload = WORKLOADS["thumbnails"]
    table = write_table(tmp_path / "t", workload, {"image": [encode(np.zeros((32, 32, 3), np.uint8))]}, workload.rows)
    assert speed.measure("bare", default_case("thumbnails", table, 0.1), tmp_path)["samples_per_second"] > 0
