"""A fingerprint changes with what a transform computes, and with nothing else."""

import inspect
import json
import os
import subprocess
import sys
import textwrap
from functools import partial
from hashlib import sha256

import albumentations as A
import pytest
import timm.data
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torchvision.transforms import v2
from transformers import CLIPImageProcessor, CLIPProcessor, PreTrainedTokenizerFast

from headrace.config.targets import live_target, recipe_entries
from headrace.pipeline.resume import changed_settings
from headrace.transforms.fingerprint import fingerprint
from tests.support.tables import pixels
from tests.support.user_code import noise

IMPORTS = """
import argparse, collections, dataclasses, enum, functools, itertools, logging, operator, os, pathlib, random, re
import threading, types
import numpy as np
"""


def built(program, value=1):
    """The `f` of a program without a source file, in which `VALUE` stands for the value."""
    names = {"__name__": "__main__", "torch": torch}
    exec(IMPORTS + textwrap.dedent(program).replace("VALUE", repr(value)), names)
    return names["f"]


def callable_class(init, call, head="class C:"):
    return f"{head}\n def __init__(self): {init}\n def __call__(self, x): {call}\nf = C()"


DEPEND_ON_THE_VALUE = [
    "f = lambda x: x + VALUE",
    "f = (lambda by: lambda x: [x + by for _ in 'a'])(VALUE)",
    "def f(x, by=VALUE): return x + by",
    "def f(x, *, by=VALUE): return x + by",
    "f = lambda x: dict(aVALUE=x)",
    "f = lambda x: x in {'a', 'b', 'cVALUE'}",
    "f = functools.partial(lambda x, by: x + by, by=VALUE)",
    "f = functools.partial(lambda x, **given: x + given.pop('by'), by=VALUE)",
    "def f(x, given={'by': VALUE}):\n given = dict(given)\n return x + given.pop('by')",
    "f = functools.partial(np.add, VALUE)",
    "f = operator.methodcaller('__add__', VALUE)",
    "f = {1: VALUE}.get",
    "@dataclasses.dataclass\nclass C:\n by: int\n def __call__(self, x): self.by = self.by or x\nf = C(VALUE)",
    "f = np.vectorize(lambda x: x + VALUE)",
    "BY = VALUE\ndef helper(x): return helper(x - 1) if x else BY\nf = lambda x: helper(x)",
    "@functools.cache\ndef table(x): return VALUE\nf = lambda x: table(x)",
    "@torch.no_grad()\ndef f(x): return x + VALUE",
    "args = argparse.Namespace(sizes={'train': VALUE})\nf = lambda x: args.sizes['train']",
    "LEVELS = np.arange(5000.0)\nLEVELS[2500] = VALUE\nf = lambda x: LEVELS[x]",
    "WORDS = {'a', 'b', 'cVALUE'}\nf = lambda x: x in WORDS",
    "WORD = re.compile('aVALUE')\nf = lambda x: WORD.match(str(x))",
    "FILE = pathlib.Path('/data/vVALUE/table')\nf = lambda x: str(FILE)",
    "Mode = enum.Enum('Mode', 'm1 m2')\nMODE = Mode.mVALUE\nf = lambda x: (x, MODE)",
    "STEPS = dict([('a', abs), ('b', str)][:: 3 - 2 * VALUE])\nf = lambda x: [step(x) for step in STEPS.values()]",
    "BY = {1: {'by': VALUE}}\ndef f(x): BY[x].copy()['y'] = x",
    "@dataclasses.dataclass\nclass C:\n by: int\n def __call__(self, x): return x + self.by\nf = C(VALUE)",
    "class C:\n def set(self, by): self.by = by\n def add(self, x): return self.by\nc = C()\nc.set(VALUE)\nf = c.add",
    "class C:\n BY = VALUE\n @functools.cached_property\n def by(self): return self.BY\n"
    " def __call__(self, x): return self.by\nf = C()",
    callable_class("self.by = VALUE", "return vars(self)"),
    callable_class("self.by = VALUE", "return vars(self)", "class C:\n __getstate__ = lambda self: 1 / 0"),
    callable_class("self.by = VALUE", "return id(self)", "class C:\n __slots__ = ['by']"),
    callable_class(
        "self.by = VALUE", "return super().__call__(x)", "class B:\n __call__ = lambda b, x: b.by\nclass C(B):"
    ),
    "f = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.PReLU(init=VALUE).bfloat16())",
    "class C(torch.nn.Module):\n def forward(self, x): return x + VALUE\nf = C()",
    "class C(torch.nn.Module):\n def forward(self, x): return x\nf = C()\nf._forward_hooks[0] = lambda *_: VALUE",
    "class C:\n by = VALUE\n def __call__(self, x): pass\nc, read = C(), lambda own: own.by\nf = lambda x: read(c)",
    # What it writes, but computes from the old value or writes only in part.
    callable_class("self.table = torch.ones(VALUE)", "self.table = self.table.to(x.device)"),
    callable_class("self.table = np.ones(VALUE)", "moved = torch.as_tensor(self.table); self.table = moved"),
    callable_class("self.table = np.ones(VALUE)", "\n  moved = torch.as_tensor(self.table)\n  self.table = moved"),
    callable_class("self.a, self.b = 0, VALUE", "self.a, self.b = float(self.a), float(self.b)"),
    callable_class("self.table = [0, VALUE]", "table = self.table; table[0] = 0; return table[x]"),
    callable_class("self.options = {'by': VALUE}", "self.options.update(h=x); return dict(**self.options)"),
    "TABLE = torch.ones(VALUE)\ndef f(x):\n global TABLE\n TABLE = TABLE.to(x.device)",
    "BY = {'a': VALUE}\ndef f(x):\n for key, by in BY.items(): BY[key] = float(by)",
    "BY = {'by': VALUE}\ndef f(x):\n BY.setdefault('bias', abs(x))\n return dict(**BY)",
    "BY = {'by': VALUE}\nf = lambda x: BY.setdefault('by', 0)",
    "BY = {'by': VALUE}\ndef f(x):\n BY[x] = x\n return BY['by']",
    # Keys and names that are not constants.
    "BY = {'a': 0, 'ab': VALUE}\nf = lambda x: BY.get('a' + x)",
    "BY = {'a': 0, ('a', 1): VALUE}\nf = lambda x: BY.get(('a', x))",
    "BY = {'a': VALUE}\nf = lambda x: map(BY.get, 'ab')",
    "BY = [{}, {'by': None}][VALUE - 1]\nf = lambda x: BY.get('by', 3)",
    "own = types.ModuleType('own')\nexec('BY = VALUE\\ndef set(by):\\n global BY\\n BY = by', vars(own))\n"
    "f = lambda x: getattr(own, x)",
    "def step(x): return VALUE\nf = lambda x: globals()[x](x)",
    "f = functools.partial(lambda x, token: x + token, token='tVALUE')",
    "SWAPS = {'password': 'pVALUE'}\nf = lambda x: SWAPS[x]",
    "f = bytearray([VALUE]).count",
    "TOKEN = 'tVALUE'\nf = lambda x: x + TOKEN",
    "f = functools.singledispatch(lambda x: x)\nf.register(int, lambda x: VALUE)",
    "f = torch.jit.trace(torch.nn.Sequential(torch.nn.PReLU(init=VALUE)), torch.ones(1))",
    "f = torch.jit.trace(torch.nn.Sequential(torch.nn.LeakyReLU(VALUE)), torch.ones(1))",
    "BY = collections.defaultdict(lambda: VALUE)\nf = lambda x: BY[x]",
    "BY = collections.defaultdict(lambda: VALUE)\nf = lambda x: BY['a']",
    "BY = np.ma.array([1, 2], mask=[0, VALUE - 1])\nf = lambda x: BY.sum()",
    "BY = itertools.repeat(VALUE)\nf = lambda x: next(BY)",
    "NEW = dict([('ab', 'x'), ('a', 'y')][:: 3 - 2 * VALUE])\nf = lambda x: [x.replace(old, NEW[old]) for old in NEW]",
    "ODDS = dict([('a', 0.1), ('b', 0.9)][:: 3 - 2 * VALUE])\nf = lambda x: list(ODDS.values())",
]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("program", DEPEND_ON_THE_VALUE)
def test_a_changed_value_changes_it_and_a_second_run_does_not(program):
    assert fingerprint(built(program)) == fingerprint(built(program)) != fingerprint(built(program, 2))


@pytest.mark.parametrize(
    "program",
    [
        "calls = 0\ndef f(x):\n global calls\n calls += VALUE",
        "def make(calls=0):\n def f(x):\n  nonlocal calls\n  calls += VALUE\n return f\nf = make()",
        "def f(x, seen=[]): seen.append(VALUE)",
        "@dataclasses.dataclass\nclass C:\n calls: int = 0\n def __call__(self, x): self.calls += VALUE\nf = C()",
        "def f(x): f.calls += VALUE\nf.calls = 0",
        "SEEN = collections.Counter()\ndef f(x): SEEN[x + 1] += VALUE",
        "SEEN = collections.defaultdict(list)\ndef f(x): SEEN[x].append(VALUE)",
        "SEEN = np.zeros(2)\ndef f(x): SEEN[0] += VALUE",
        "OWN = {'by': VALUE}\ndef f(x):\n if 'file' not in OWN: OWN['file'] = [x]",
        "rng, n, lock = np.random.default_rng(), itertools.count(), threading.Lock()\n"
        "def f(x):\n with lock: logging.getLogger().debug(rng.random() + next(n) + VALUE)",
        callable_class("self.calls, self.by = 0, VALUE", "self.calls += self.by"),
        callable_class("self.seen, self.by = {}, VALUE", "self.seen.setdefault(x, self.by)"),
        callable_class("self.seen, self.by = {}, VALUE", "seen = self.seen; seen[x] = self.by"),
        callable_class("self.by = VALUE", "self.table = getattr(self, 'table', [self.by])"),
        callable_class("self.rng, self.by = random.Random(), VALUE", "vars(self)['rng'].random()"),
        "class C(torch.nn.Module):\n calls = 0\n def count(self): self.calls += VALUE\n"
        " def forward(self, x): self.count()\nf = C()",
    ],
)
def test_what_a_transform_writes_as_it_runs_does_not_count(program):
    before = fingerprint(transform := built(program))
    transform(1)
    assert fingerprint(transform) == before == fingerprint(built(program)) != fingerprint(built(program, 2))


@pytest.mark.parametrize(
    "program",
    [
        "args = argparse.Namespace(size=8, rank=VALUE)\nf = lambda x: args.size",
        "f = functools.partial(lambda x, config: config['size'], config={'size': 8, 'resume': VALUE})",
        callable_class("self.args = argparse.Namespace(size=8, rank=VALUE)", "return [self.args.size for _ in x]"),
        callable_class("self.args = argparse.Namespace(size=8, rank=VALUE)", "args = self.args; return args.size"),
        callable_class("self.size, self.rank = 8, VALUE", "return self.size") + "\ng, f = f, lambda x: g(x=x)",
        "class C(torch.nn.Module):\n def forward(self, x): return self.size\nf = C()\nf.size, f.rank = 8, VALUE",
        "config = {'size': 8, 'rank': VALUE}\nf = lambda x: config.get('size', len(x)) + config.get('pad')",
        callable_class("self.by, self.fingerprint = VALUE, 'first'", "return self.by"),
        callable_class("self.url = 's3://me:pVALUE@lake/a'", "return vars(self)"),
        "DEVICE = torch.device('cuda', VALUE)\nf = lambda x: DEVICE",
        "def f(x):\n 'Version VALUE.'\n return x",
    ],
)
def test_what_it_does_not_read_and_what_belongs_to_a_process_do_not_count(program):
    assert fingerprint(built(program)) == fingerprint(built(program, 2))


SCRIPT = """
import sys
from headrace.transforms.fingerprint import fingerprint
HERE, WORDS = pathlib.Path(__file__).parent / "words", set("abcdefgh")
NUMBERS, LOG = {word: ord(word) for word in WORDS}, logging.getLogger(__name__)
@dataclasses.dataclass
class Step:
    words: frozenset
    def __call__(self, x):
        # COMMENT
        try: LOG.info(os.environ.get("PYTHONHASHSEED"), HERE, __name__, NUMBERS)
        except OSError: pass
        return np.abs(x) in {"p", "q", "r"} or self
steps = [Step(frozenset(WORDS)), lambda x: x]
print(fingerprint(lambda x: [step(x) for step in steps]))
assert "torch" not in sys.modules
"""


def test_it_is_the_same_in_another_process_and_folder_and_layout(tmp_path):
    def printed(name, script, seed):
        (tmp_path / name).mkdir()
        (path := tmp_path / name / "script.py").write_text(IMPORTS + script)
        command = [sys.executable, "-c", f"import runpy; runpy.run_path({str(path)!r}, run_name={name!r})"]
        return subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed})

    moved = "\n\nOTHER = 1\n" + SCRIPT.replace("# COMMENT", '"""Text."""\n\n').replace("try: ", "try:\n            ")
    assert printed("__main__", SCRIPT, "1") == printed("__mp_main__", moved, "2")


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda p: A.Compose([A.OneOf([A.Rotate(p=p), A.Blur()], p=1)]), lambda own, image: own(image=image)),
        (
            lambda p: A.Lambda(partial(lambda image, by, **_: image * by, by=p), p=1),
            lambda own, image: own(image=image),
        ),
        (
            lambda p: A.Compose([A.Rotate()], A.BboxParams("coco", ["labels"], min_visibility=p)),
            lambda own, image: own(image=image, bboxes=[[1, 1, 5, 5]], labels=["cat"]),
        ),
        (lambda p: v2.RandomOrder([v2.Lambda(lambda x: x * p)]), lambda own, image: own(torch.tensor(image))),
        (lambda p: timm.data.auto_augment_transform(f"v0-mstd{p}", {"translate_const": 4}), None),
    ],
)
def test_a_librarys_object_counts_by_its_arguments_before_and_after_a_call(make, call):
    before = fingerprint(transform := make(0.5))
    call(transform, pixels(0)) if call else transform(Image.fromarray(pixels(0)))
    assert fingerprint(transform) == before == fingerprint(make(0.5)) != fingerprint(make(0.25))


def test_the_order_in_which_albumentations_lists_its_methods_does_not_count():
    before = fingerprint(rotation := A.Rotate())
    rotation._key2func = dict(reversed(rotation._key2func.items()))  # as under another PYTHONHASHSEED
    assert fingerprint(rotation) == before


def test_a_generator_does_not_count_even_by_its_name():
    """albumentations' generators become properties when the first image is transformed."""
    before = fingerprint(step := built(callable_class("self.rng = random.Random()", "return vars(self)")))
    del step.rng
    assert fingerprint(step) == before


def test_a_processor_counts_by_its_vocabulary_and_settings_and_not_by_its_folder_or_last_call(tmp_path):
    def processor(folder, word="cat", side=8):
        words = Tokenizer(models.WordLevel({"unk": 0, word: 1}, "unk"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        PreTrainedTokenizerFast(tokenizer_object=words, pad_token="unk").save_pretrained(tmp_path / folder)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path / folder)
        return CLIPProcessor(CLIPImageProcessor(crop_size=side), tokenizer)

    before = fingerprint(first := processor("a"))
    first(text=["cat cat", "cat"], images=pixels(0), padding=True, truncation=True, max_length=4)
    assert fingerprint(first) == fingerprint(processor("b")) == before
    assert len({before, fingerprint(processor("c", word="dog")), fingerprint(processor("d", side=9))}) == 3


def changes(saved, value):
    return changed_settings(saved, recipe_entries("augment", value, saved), accept_changed_code=False)


def test_a_recipe_names_the_object_that_changed_and_holds_none_of_its_values():
    def listed(word):
        return [live_target(lambda image: image), live_target(built("f = functools.partial(print, VALUE)", word))]

    saved = recipe_entries("augment", listed("private"))
    assert "private" not in json.dumps(saved)
    assert recipe_entries("augment", saved["augment"], saved) == {"augment": saved["augment"]}
    assert changes(saved, listed("private")) == []
    (line,) = changes(saved, listed("other"))
    assert "functools.partial (object 2 in augment) changed" in line and "run.accept_changed_code=true" in line


def test_a_recipe_sorts_a_set_and_fingerprints_any_other_object():
    assert recipe_entries("augment", frozenset("cadbe")) == {"augment": list("abcde")}
    saved = recipe_entries("augment", built("f = lambda x: VALUE"))
    assert changes(saved, built("f = lambda x: VALUE")) == []
    assert "the objects in augment changed" in changes(saved, built("f = lambda x: VALUE", 2))[0]
    assert changes({"augment": ["range(0, 3)"]}, [range(3)]) == []  # as version 0.1 saved it
    assert len(changes({"augment": ["range(0, 3)"]}, [range(4)])) == 1


def test_a_fingerprint_is_taken_when_the_object_is_given():
    saved = recipe_entries("augment", listed := [live_target(rotation := v2.RandomRotation(9))])
    rotation.degrees = [0, 1]
    assert changes(saved, listed) == []
    assert len(changes(saved, [live_target(rotation)])) == 1


def test_a_recipe_of_version_0_1_is_compared_by_repr_and_source():
    listed = [live_target(noise), live_target(v2.RandomInvert(0.3))]
    saved = {
        "augment": [
            {"_target_": "tests.support.user_code.noise", "_instance_": "<function noise>"},
            {"_target_": "torchvision.transforms.v2._color.RandomInvert", "_instance_": "RandomInvert(p=0.3)"},
        ],
        "the code of tests.support.user_code.noise": sha256(inspect.getsource(noise).encode()).hexdigest()[:12],
    }
    assert changes(saved, listed) == []
    assert "p=0.4" in changes(saved, [listed[0], live_target(v2.RandomInvert(0.4))])[0]
    assert len(changes(saved | {"the code of tests.support.user_code.noise": "0" * 12}, listed)) == 1
