"""`mixmatrix check`."""

import traceback

from mixmatrix.cli.flags import settings_from
from mixmatrix.cli.output import console, table
from mixmatrix.errors import CheckFailed, UsageError
from mixmatrix.matrix.progress import say
from mixmatrix.registry.catalog import MIXERS
from mixmatrix.registry.checks.suite import Report, examine, first_breaches, mixer_checks
from mixmatrix.registry.loading import load_plugins
from mixmatrix.registry.options import check_options
from mixmatrix.registry.rules import RULES
from mixmatrix.tasks.reading.cache import with_progress

_WORDS = {"holds": "ok", "broken": "BROKEN", "declared": "excepted"}


def check_command(name: str, plugins: list[str], settings: list[str] | None, dim: int, heads: int, device: str) -> int:
    """Returns the exit status."""
    problems = load_plugins(plugins).problems
    if problems and name not in MIXERS:
        raise UsageError(problems[0])
    if name.endswith(".py"):
        raise UsageError(f"check takes a mixer's name, as in: check NAME --plugin {name}")
    given = {key.removeprefix(f"{name}."): value for key, value in settings_from(settings, "degree=3").items()}
    options = check_options(MIXERS.get(name), given)
    try:
        checks = mixer_checks(name, dim=dim, heads=heads, device=device, **options)
    except CheckFailed as error:
        traceback.print_exception(error.__cause__)
        console().print(f"{error}. If it needs another size, give --dim and --heads.", soft_wrap=True)
        return 1
    say(f"{name}: {len(checks)} checks at width {dim} with {heads} heads, on {device}")
    report = examine(with_progress(checks, "checking"))
    _print(name, report)
    return int(bool(first_breaches(report.results)))


def _print(name: str, report: Report) -> None:
    out, sites = console(), list(dict.fromkeys(result.site for result in report.results))
    words = {(result.rule, result.site): _WORDS[result.status] for result in report.results}
    grid = table("rule", *sites)
    for rule in RULES:
        if any(row := [words.get((rule, site), "") for site in sites]):
            grid.add_row(rule, *row)
    out.print(grid)
    lines = [f"{what}: {value}" for what, value in report.measured.items()]
    declared = {result.rule: result.detail for result in report.results if result.status == "declared"}
    lines += [f"excepted from {rule!r}, which marks its runs: {why}" for rule, why in declared.items()]
    broken = first_breaches(report.results)
    for result in broken:
        if result.cause is not None:
            traceback.print_exception(result.cause)
        lines.append(f"\n{name} ({result.site}) {result.detail}.")
    verdict = f"breaks {', '.join(result.rule for result in broken)}" if broken else "passes"
    out.print("\n".join([*lines, f"\n{name} {verdict}."]), soft_wrap=True)
