"""`python -m mixmatrix.gpu`, which `make gpu` runs. This process starts the workers, and never uses the GPU itself."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from mixmatrix.console import say
from mixmatrix.devices import device_of, warn_of_an_unseen_gpu
from mixmatrix.errors import unknown_name
from mixmatrix.gpu.checks import Check, Finding, Settings, run_checks
from mixmatrix.gpu.report import as_markdown, summary
from mixmatrix.gpu.speed import time_mixers
from mixmatrix.matrix.processes import start_server
from mixmatrix.registry import builtin

# Each part with its title and its share of the time. What a part leaves over goes to those after it.
PARTS = {
    "mixers": ("Mixers: the widest gap to the plain form in float64 on the CPU", 0.2),
    "speed": ("The benchmark: one layer, at samples x tokens x width", 0.2),
    "paper": ("Training steps on made-up batches", 0.4),
    "kernels": ("Kernels: the widest gap to the plain form in float64 on the CPU", 0.2),
}
WITH_FLA_KERNELS = ("gated_deltanet", "kda", "gla", "mamba2", "deltaproduct", "mlstm")
TRAINED_MIXERS = ("attention", "plga")  # the baseline, and the default mixer that needs the most memory


def main(
    parts: Annotated[str, typer.Option(help="The parts to run.")] = ",".join(PARTS),
    mixers: Annotated[str, typer.Option(help="The built-in mixers to compare and to train, if not the usual.")] = "",
    tasks: Annotated[str, typer.Option(help="The tasks to train, if not all.")] = "",
    minutes: Annotated[float, typer.Option(min=0.01, help="What has not run by then is left out.")] = 9.5,
    folder: Annotated[Path, typer.Option(help="Where report.md and log.txt are written.")] = Path("mixmatrix-runs/gpu"),
) -> None:
    """Try every mixer, the benchmark, each task's paper model and the kernels on this machine's GPU."""
    started = time.monotonic()
    chosen_parts = [part for part in PARTS if part in _names(parts, "part", list(PARTS))]
    compared = _names(mixers, "mixer", list(builtin.MIXERS))
    trained = compared if mixers else TRAINED_MIXERS
    task_names = _names(tasks, "task", list(builtin.TASKS))
    folder.mkdir(parents=True, exist_ok=True)
    log, report = folder / "log.txt", folder / "report.md"
    log.write_text("")

    warn_of_an_unseen_gpu(Settings())
    on_gpu = device_of(Settings()) == "cuda"
    preface = "Any tracebacks are in log.txt."
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
        preface = (
            "**No CUDA GPU was used.** This ran at small sizes, with the `smoke` models and Triton's interpreter, "
            f"so it tests the command and says nothing about CUDA. {preface}"
        )
    os.environ["HF_HUB_OFFLINE"] = "1"
    start_server([], ["mixmatrix.gpu.mixers", "mixmatrix.gpu.speed"])

    def run_part(part: str, deadline: float) -> Iterator[Finding]:
        if part == "speed":
            return time_mixers(on_gpu, deadline, folder)
        if part == "mixers":
            checks = [Check(name, "mixers.check_mixer", (name in WITH_FLA_KERNELS,)) for name in compared]
        elif part == "paper":
            pairs = [(task, mixer) for mixer in trained for task in task_names]
            checks = [Check("/".join(pair), "paper.check_training", pair) for pair in pairs]
        else:
            checks = [Check("pom[triton=true]", "mixers.check_kernel", ("pom", {"triton": True}, "triton"))]
            checks += [
                Check(name, "mixers.check_kernel", (name, {}, "fla")) for name in WITH_FLA_KERNELS if name in compared
            ]
        return run_checks(checks, deadline, log)

    findings: dict[str, list[Finding]] = {}

    def record(title: str, found: Iterator[Finding]) -> None:
        """Write the report anew after each finding, so that a command that is cut short leaves one."""
        say(f"\n{title}")
        for finding in found:
            findings.setdefault(title, []).append(finding)
            figures = [f"{heading}: {figure}" for heading, figure in finding.figures.items()]
            say("  ".join([finding.status, finding.name, *figures, finding.remark]).rstrip())
            report.write_text(as_markdown(findings, f"It took {time.monotonic() - started:.0f} s. {preface}"), "utf-8")

    record("The machine", run_checks([Check("the device", "machine.check_machine")], started + 60 * minutes, log))
    if findings["The machine"][0].status == "ok":
        deadline = started
        for part in chosen_parts:
            title, share = PARTS[part]
            deadline += 60 * minutes * share / sum(PARTS[each][1] for each in chosen_parts)
            record(title, run_part(part, deadline))
    say(f"\n{summary(findings)}{'' if on_gpu else ', with no GPU'}. The report is {report}")
    raise typer.Exit(int(any(finding.status == "FAILED" for found in findings.values() for finding in found)))


def _names(text: str, kind: str, known: list[str]) -> list[str]:
    """Return the names between the commas, or all known ones if there are none."""
    names = [name.strip() for name in text.split(",") if name.strip()]
    for name in names:
        if name not in known:
            raise typer.BadParameter(unknown_name(kind, name, known))
    return names or known


if __name__ == "__main__":
    typer.run(main)
