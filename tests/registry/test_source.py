"""A plugin's version, and the copy of it that a cell runs."""

import pickle
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from mixer_helpers import plugin_source

from mixmatrix import UsageError, register_mixer
from mixmatrix.mixers.pom import PoM
from mixmatrix.registry.catalog import MIXERS
from mixmatrix.registry.loading import load_plugins
from mixmatrix.registry.source import take_snapshot

WITH_NEIGHBOUR = plugin_source(factor="FACTOR", header="from near import FACTOR")


def snapshot_of(name, target=None):
    if target:
        assert not load_plugins([target]).problems
    return take_snapshot("mixer", MIXERS.get(name), Path(tempfile.mkdtemp(dir=".")).resolve())


def version_of(target):
    return snapshot_of("mine", target).version


def test_a_built_in_has_a_number_and_needs_no_copy(write):
    snapshot = snapshot_of("pom")
    assert (snapshot.version, snapshot.folder) == (str(PoM.version), None)
    assert snapshot.load().cls is PoM


def test_the_version_ignores_comments_formatting_and_place(write):
    source, versions = plugin_source(), set()
    for text in (
        source,
        "# A note.\n\n\n" + source.replace("2 * x", "(2*x)  # doubles").replace('"mine"', "'mine'"),
        source.replace("    ", "\t").replace("\n", "\r\n"),
        source.replace("Scales.", "Doubles each token."),
    ):
        write("mine.py", text)
        versions.add(version_of("mine.py"))
    del MIXERS.loaded["mine"]
    write("elsewhere/renamed.py", source)
    assert versions == {version_of("elsewhere/renamed.py")}


def test_the_version_follows_the_code_and_the_neighbours_that_it_imports(write):
    files = {"mine.py": WITH_NEIGHBOUR, "near.py": "from far import FACTOR", "far.py": "FACTOR = 2"}
    for file, text in files.items():
        write(file, text)
    versions = [version_of("mine.py")]
    for file, text in files.items():
        write(file, text + "\nEXTRA = 1")
        versions.append(version_of("mine.py"))
    assert len(set(versions)) == 4

    write("unrelated.py", "A = 1")
    write("torch.py", "A = 1")
    assert version_of("mine.py") == versions[-1]


def test_the_version_of_a_package_follows_every_file_and_its_name(write):
    write("pack/__init__.py", plugin_source())
    versions = set()
    for first, second in [("1", "2"), ("1", "3"), ("3", "1")]:
        write("pack/first.txt", first)
        write("pack/second.txt", second)
        versions.add(version_of("pack"))
    write("pack/.DS_Store", "1")
    write("pack/__pycache__/old.pyc", "1")
    assert len(versions) == 3 and version_of("pack") in versions


def test_the_version_follows_that_of_a_built_in_base(write, monkeypatch):
    header = "from mixmatrix.mixers.pom import PoM"
    write("mine.py", plugin_source(header=header).replace("torch.nn.Module", "PoM"))
    before = version_of("mine.py")
    monkeypatch.setattr(PoM, "version", PoM.version + 1)
    assert version_of("mine.py") != before


def test_a_neighbour_named_like_a_library_is_not_copied(write, tmp_path):
    write("installed/optional_library.py", "IS_THE_LIBRARY = True")
    write("installed/optional_library-1.dist-info/METADATA", "Name: optional_library")
    write("installed/optional_library-1.dist-info/top_level.txt", "optional_library")
    sys.path.append(str(tmp_path / "installed"))
    write("optional_library.py", "")
    write("mine.py", plugin_source(header="def later(): import optional_library"))
    assert [path.name for path in snapshot_of("mine", "mine.py").folder.iterdir()] == ["mine.py"]


def test_a_class_without_a_file_never_repeats_its_version(write):
    cls = register_mixer("mine")(type("Mine", (torch.nn.Identity,), {"__module__": "a_notebook"}))
    assert snapshot_of("mine").version != snapshot_of("mine").version
    cls.lock = threading.Lock()
    with pytest.raises(UsageError, match="cannot be sent to another process"):
        snapshot_of("mine")


def test_snapshots_run_in_another_process_after_the_originals_change(write):
    undecorated = plugin_source(factor=5).replace('@register_mixer("mine")', "")
    files = {
        "work/mine.py": WITH_NEIGHBOUR,
        "work/near.py": "FACTOR = 2",
        "work/random.py": plugin_source("shadow", 3),
        "work/pack/__init__.py": "from .part import Scale",
        "work/pack/part.py": plugin_source("packaged", 4),
        "work/layers.py": undecorated,
        "work/names.py": "import mixmatrix\nfrom layers import Scale\nmixmatrix.register_mixer('apart')(Scale)",
    }
    for file, text in files.items():
        write(file, text)
    names = load_plugins(["work/mine.py", "work/random.py", "work/pack", "work/names.py"]).mixers
    exec(plugin_source("notebook", 6), {"__name__": "a_notebook"})
    snapshots = [snapshot_of(name) for name in [*names, "notebook"]]
    for file in files:
        write(file, "raise RuntimeError('being edited')")

    script = """
import pickle, sys, torch
sys.path.append("work")
print(*(snapshot.load().cls(1)(torch.tensor(1)).item() for snapshot in pickle.load(sys.stdin.buffer)))
"""
    result = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(snapshots), capture_output=True)
    assert result.stdout.split() == b"2 3 4 5 6".split(), result.stderr.decode()


@pytest.mark.parametrize("factor", [5, 6])
def test_two_plugins_cannot_have_different_neighbours_of_one_name(write, factor):
    for name, own in (("first", 5), ("second", factor)):
        write(f"{name}/near.py", f"FACTOR = {own}")
        write(f"{name}/{name}_mixer.py", WITH_NEIGHBOUR.replace('"mine"', f'"{name}"'))
        assert not load_plugins([f"{name}/{name}_mixer.py"]).problems
    if factor == 5:
        assert (snapshot_of("second").folder / "near.py").exists()
    else:
        with pytest.raises(UsageError, match=r"first/near\.py and not its own .*second/near\.py"):
            snapshot_of("second")
