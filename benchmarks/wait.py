"""How long a user waits for the default matrix. Every matrix starts with an empty cache and store, in FOLDER.

python benchmarks/wait.py OLD NEW FOLDER    the CPU time at two commits, and then the time of the quick commands
python benchmarks/wait.py NEW FOLDER        with a plugin, on all cores: the first comparison, and the time left

Two commits run side by side, one cell at a time each, so that a busy moment of the machine falls on both.
"""

import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

ROUNDS = 5


def unpack(commit: str, folder: Path) -> Path:
    folder.mkdir(parents=True)
    subprocess.run(["git", "archive", "--output", folder / "code.tar", commit], check=True)
    shutil.unpack_archive(folder / "code.tar", folder)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "mixmatrix"], check=True)  # as pip would
    return folder


def start(folder: Path, line: str, **streams: Any) -> psutil.Popen:
    """Start a command of the mixmatrix that is unpacked in the folder."""
    environment = os.environ | {"PYTHONPATH": str(folder), "MIXMATRIX_CACHE": str(folder / "cache")}
    with (folder / "log.txt").open("a") as log:
        command = [sys.executable, "-m", "mixmatrix", *line.split()]
        return psutil.Popen(command, cwd=folder, env=environment, text=True, **{"stdout": log, "stderr": log} | streams)


def cpu_seconds(commands: list[psutil.Popen]) -> list[float]:
    """Wait for the commands, and return the CPU time that each has used with all its processes.

    The processes are polled, because the server that forks the cells outlives the command and is not counted by `wait`.
    """
    seconds: list[dict[psutil.Process, float]] = [{} for _ in commands]
    while any(command.poll() is None for command in commands):
        for command, seconds_of in zip(commands, seconds, strict=True):
            if command.poll() is not None:
                continue
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in (command, *command.children(recursive=True)):
                    times = process.cpu_times()
                    seconds_of[process] = times.user + times.system
        time.sleep(0.2)
    return [sum(seconds_of.values()) for seconds_of in seconds]


def wall_seconds(folder: Path, line: str) -> float:
    started = time.perf_counter()
    if start(folder, line).wait():
        sys.exit(f"`{line}` failed; see {folder / 'log.txt'}.")
    return time.perf_counter() - started


def compare(old: Path, new: Path) -> None:
    commands = [start(folder, "run --jobs 1") for folder in (old, new)]
    old_seconds, new_seconds = cpu_seconds(commands)
    if any(command.returncode for command in commands):
        sys.exit(f"A matrix failed; see log.txt in {old} and {new}.")
    print(f"CPU time: {old_seconds:.0f} s, then {new_seconds:.0f} s; ratio {new_seconds / old_seconds:.2f}", flush=True)

    for line in ("report", "run", "list"):
        rounds = [(wall_seconds(old, line), wall_seconds(new, line)) for _ in range(ROUNDS)]
        old_seconds, new_seconds = map(statistics.median, zip(*rounds, strict=True))
        print(f"{line}: {old_seconds:.1f} s, then {new_seconds:.1f} s; ratio {new_seconds / old_seconds:.2f}")


def follow(folder: Path) -> None:
    """Print when the first comparison came, and each estimate of the time left beside the truth."""
    wall_seconds(folder, "new mine")
    started = time.perf_counter()
    command = start(folder, "run --plugin mine.py", stderr=subprocess.PIPE)
    lines = [(time.perf_counter() - started, line) for line in command.stderr]
    total = time.perf_counter() - started
    (folder / "progress.txt").write_text("".join(f"{seconds:5.0f} {line}" for seconds, line in lines))
    if command.wait():
        sys.exit(f"The matrix failed; see {folder / 'progress.txt'}.")

    first = next(seconds for seconds, line in lines if "(seed 0" in line)
    print(f"the first comparison came after {first:.0f} s of {total:.0f}; ratio {first / total:.2f}")
    for seconds, line in lines:
        estimate = re.search(r"about \d+ \w+ left", line)
        if estimate:
            print(f"{estimate[0]}, and it took {total - seconds:.0f} s")


if __name__ == "__main__":
    *commits, root = sys.argv[1:]
    folders = [unpack(commit, Path(root, str(number)).resolve()) for number, commit in enumerate(commits)]
    if len(folders) == 2:
        compare(*folders)
    else:
        follow(*folders)
