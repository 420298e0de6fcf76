"""`slopewood check`."""

from typing import Any

from slopewood.cli import terminal
from slopewood.cli.files import Job, OpenJob
from slopewood.cli.messages import naming_rows


def run(is_strict: bool, as_json: bool, **flags: Any) -> int:
    """Compare a table with the training data, and return the exit status."""
    job = Job(**flags)
    opened = OpenJob(job)
    whole = opened.whole()
    with naming_rows(job.table, whole.rows):
        result = opened.estimator.check(whole.frame).to_dict()
    opened.log_notes()
    for finding in result["findings"]:
        finding["first_rows"] = whole.rows.gather(finding["first_rows"]).to_list()
    status = int(is_strict and not result["ok"])
    if as_json:
        terminal.show_json(result)
        return status
    summary = f"Rows outside the training data: {result['n_flagged']:,} of {result['n_rows']:,}"
    rows = [
        (found["column"], f"{found['n_rows']:,}", str(found["first_rows"][0]), found["message"])
        for found in result["findings"]
    ]
    if rows:
        terminal.show_table(summary, ["column", "rows", "first row", "finding"], rows, "lrrl")
    terminal.show(*([] if rows else [summary]), *result["notes"])
    return status
