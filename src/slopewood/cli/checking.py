"""`slopewood check`."""

from slopewood.cli import terminal
from slopewood.cli.mistakes import in_rows
from slopewood.cli.streaming import Job, OpenJob


def run(job: Job, as_json: bool) -> bool:
    """Compare a table with the training data, and return whether nothing was found."""
    opened = OpenJob(job)
    whole = opened.whole()
    with in_rows(job.table, whole.rows):
        result = opened.estimator.check(whole.frame).to_dict()
    opened.conclude()
    for finding in result["findings"]:
        finding["first_rows"] = whole.rows.gather(finding["first_rows"]).to_list()
    if as_json:
        terminal.show_json(result)
        return result["ok"]
    summary = f"Rows outside the training data: {result['n_flagged']:,} of {result['n_rows']:,}"
    rows = [
        (own["column"], f"{own['n_rows']:,}", str(own["first_rows"][0]), own["message"])
        for own in result["findings"]
    ]
    if rows:
        terminal.show_table(summary, ["column", "rows", "first row", "finding"], rows, "lrrl")
    terminal.show(*([] if rows else [summary]), *result["notes"])
    return result["ok"]
