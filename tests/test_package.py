"""The package's imports have no circles, and it works without its extras."""

import graphlib
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import grimp
import pytest
from helpers import ROOT

from mixmatrix.extras import EXTRA_OF

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DISTRIBUTIONS = {"bidi": "python-bidi", "mmdet": "onedl-mmdetection"}  # where they differ from the library's name


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("mixmatrix", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 300  # a circle raises CycleError


@pytest.mark.parametrize(("library", "extra"), EXTRA_OF.items())
def test_the_extra_that_a_message_names_installs_the_library(library, extra):
    installed = [re.split("[<>=]", requirement)[0] for requirement in PROJECT["optional-dependencies"][extra]]
    assert DISTRIBUTIONS.get(library, library.replace("_", "-")) in installed


@pytest.fixture(scope="module")
def without_extras(tmp_path_factory):
    """Runs a command in a copy of this environment, made of links, that lacks the optional libraries."""
    folder, libraries = tmp_path_factory.mktemp("light"), tmp_path_factory.mktemp("libraries")
    left_out = {*EXTRA_OF, *(name.replace("-", "_") for name in DISTRIBUTIONS.values())}
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] not in left_out:
            (libraries / entry.name).symlink_to(entry)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(libraries)])}

    def run(line):
        command = [sys.executable, "-S", "-m", "mixmatrix", *line.split()]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)

    return run


@pytest.mark.long
def test_the_default_tasks_need_no_extra_and_what_needs_one_names_it(without_extras):
    done = without_extras("run --preset smoke --mixers pom")
    assert done.returncode == 0 and "[6/6]" in done.stderr, done.stderr
    for line, extra in [("report -o report.tex", "latex"), ("run --preset smoke --tasks videogen", "generation")]:
        refused = without_extras(line)
        assert refused.returncode == 2 and "Traceback" not in refused.stderr, refused.stderr
        assert f'pip install "mixmatrix[{extra}]"' in refused.stderr
    not_ready = re.findall(r"(\w+) +not ready", without_extras("list").stdout)
    assert not_ready == ["imagegen", "videogen"]
