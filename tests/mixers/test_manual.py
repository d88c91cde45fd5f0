"""docs/mixers.md stays true."""

import re
from pathlib import Path

import pytest

from mixmatrix.registry import builtin
from mixmatrix.registry.catalog import MIXERS
from mixmatrix.registry.options import declared_options

PAGE = (Path(__file__).parents[2] / "docs/mixers.md").read_text(encoding="utf-8")


def test_the_samples_run():
    samples, names = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), {}
    assert samples
    for sample in samples:
        exec(sample, names)


@pytest.mark.parametrize("name", builtin.MIXERS)
def test_every_option_is_listed_with_its_default(name):
    section = PAGE.split(f"\n### `{name}`\n")[1].split("\n#")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| `(.+?)` \|", section, re.MULTILINE))
    assert listed == {key: repr(option.default) for key, option in declared_options(MIXERS.get(name)).items()}
