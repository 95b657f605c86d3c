"""The loaders that are compared. A module has `batches(case, rank)` or `run_ranks`, and perhaps `convert(case)`."""

from dataclasses import dataclass, field

from benchmarks.workloads import WORKLOADS

ON_DISK = ("photos", "thumbnails", "tokens")
MAIN_WORKLOADS = ("lake", *ON_DISK)


@dataclass(frozen=True)
class Loader:
    title: str
    module: str
    workloads: tuple[str, ...] | None = ON_DISK  # None: all
    requirements: tuple[str, ...] = ()  # for an environment of its own
    copy: str | None = None  # the name of the format to which it converts the table
    overrides: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)

    @property
    def is_peer(self):
        return self.module not in ("local", "headrace", "bare")


def _snapshot(title, form):
    overrides = ("snapshot.enabled=true", f"snapshot.format={form}")
    return Loader(f"Headrace, {title} snapshot", "headrace", ("photos",), copy=form, overrides=overrides)


_IN_MEMORY = tuple(name for name, workload in WORKLOADS.items() if not workload.is_far)
_OLD_ARROW = ("pyarrow==14.0.2", "numpy==1.26.4", "pandas==2.2.3", "scipy==1.13.1", "opencv-python-headless<4.12")
LOADERS = {
    "loader": Loader("Headrace's loader", "local", None),
    "headrace": Loader("Headrace on Ray", "headrace", None),
    "portable": Loader("Headrace's loader, portable kernel", "local", env={"HEADRACE_KERNEL": "portable"}),
    "no_kernel": Loader("Headrace's loader, no kernel", "local", env={"HEADRACE_KERNEL": "off"}),
    "masked": Loader("Headrace, masked", "headrace", ("tokens",), overrides=("task=mlm",)),
    "snapshot_jpeg": _snapshot("JPEG", "jpeg"),
    "snapshot_raw": _snapshot("raw", "raw"),
    "bare": Loader("Headrace's code in bare processes", "bare"),
    "tuned": Loader("tuned DataLoader", "tuned", _IN_MEMORY),
    "stock": Loader("stock DataLoader", "stock", _IN_MEMORY),
    "ray_data": Loader("plain Ray Data", "ray_data", None),
    "torchdata": Loader("torchdata", "torchdata", requirements=("torchdata==0.11.0",)),
    "huggingface": Loader("Hugging Face streaming", "huggingface", MAIN_WORKLOADS, requirements=("datasets==5.2.0",)),
    "litdata": Loader("LitData", "litdata", MAIN_WORKLOADS, requirements=("litdata==0.2.76",), copy="chunks"),
    "webdataset": Loader("WebDataset", "webdataset", MAIN_WORKLOADS, requirements=("webdataset==1.0.2",), copy="tar"),
    "dali": Loader("DALI, CPU", "dali", requirements=("nvidia-dali-cuda130==2.4.0",), copy="tar"),
    "zephon": Loader("Zephon", "zephon", requirements=("zephon==0.2.0",), copy="links"),
    "petastorm": Loader("Petastorm", "petastorm", requirements=("petastorm==0.13.1", "setuptools<80", *_OLD_ARROW)),
    "tf_data": Loader("tf.data", "tf_data", requirements=("tensorflow-cpu==2.22.0",), copy="tfrecord"),
    "ffcv": Loader("FFCV", "ffcv", requirements=("ffcv==1.0.2", "numba"), copy="beton"),
    "deeplake": Loader("Deep Lake", "deeplake", requirements=("deeplake==4.7.4",), copy="deeplake"),
    "squirrel": Loader("Squirrel", "squirrel", requirements=("squirrel-core==0.20.2",), copy="msgpack"),
}
