"""`mixmatrix new`."""

import re
from importlib.resources import files
from pathlib import Path

from mixmatrix.cli.output import command_name
from mixmatrix.errors import UsageError
from mixmatrix.registry.catalog import MIXERS, TASKS, check_name


def new_command(name: str, kind: str) -> None:
    name = name.removesuffix(".py")
    check_name(name)
    catalog = MIXERS if kind == "mixer" else TASKS
    if name in catalog.names() and name not in catalog.second_names:
        raise UsageError(f"there is a {kind} called {name!r} already; choose another name")
    class_name = "".join(word[:1].upper() + word[1:] for word in re.split("[-_]", name)) + kind.title()
    template = files("mixmatrix.configs").joinpath("templates", f"{kind}.py").read_text("utf-8")
    path = Path(f"{name}.py")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(re.sub("ClassName|NAME", lambda found: name if found[0] == "NAME" else class_name, template))
    except OSError as error:
        raise UsageError(f"{path} cannot be created: {error.strerror}; choose another name or folder") from error
    compare = f"--mixers attention,{name}" if kind == "mixer" else f"--tasks {name}"
    check = f"  {command_name()} check {name} --plugin {path}\n" if kind == "mixer" else ""
    print(f"Wrote {path}. Try it with:\n{check}  {command_name()} run --plugin {path} {compare}")
