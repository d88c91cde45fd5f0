"""The report, in Markdown: a table for each part."""

from collections import Counter
from collections.abc import Mapping, Sequence

from mixmatrix.gpu.checks import Finding


def summary(parts: Mapping[str, Sequence[Finding]]) -> str:
    counts = Counter(finding.status for findings in parts.values() for finding in findings)
    return f"{counts['ok']} ok, {counts['FAILED']} failed, {counts['not run']} not run"


def as_markdown(parts: Mapping[str, Sequence[Finding]], preface: str) -> str:
    lines = ["# mixmatrix on this machine", "", f"{summary(parts)}. {preface}"]
    for title, findings in parts.items():
        headings = list(dict.fromkeys(heading for finding in findings for heading in finding.figures))
        lines += ["", f"## {title}", "", _row(["check", "result", *headings, "remark"])]
        lines.append(_row(["---"] * (len(headings) + 3)))
        for finding in findings:
            figures = [finding.figures.get(heading, "") for heading in headings]
            lines.append(_row([finding.name, finding.status, *figures, finding.remark]))
    return "\n".join(lines) + "\n"


def _row(texts: Sequence[str]) -> str:
    cells = (" ".join(text.split()).replace("|", r"\|").replace("<", r"\<") for text in texts)
    return f"| {' | '.join(cells)} |"
