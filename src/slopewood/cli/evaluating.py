"""`slopewood evaluate`."""

from collections.abc import Sequence
from pathlib import Path

import slopewood as sw
from slopewood.cli import scoring, terminal
from slopewood.cli.examples import read_for
from slopewood.cli.files import check_outputs, load_model
from slopewood.cli.roles import Roles
from slopewood.cli.settings import speaking_of_flags
from slopewood.errors import UsageError
from slopewood.tables.options import Reading


def run(
    model: Path,
    table: Path,
    roles: Roles,
    reading: Reading,
    metrics: Sequence[str],
    report: Path | None,
    n_jobs: int | None,
    as_json: bool,
) -> None:
    """Score a saved model. Columns keep the roles of training, unless given others."""
    check_outputs([report], [model, table])
    estimator = load_model(model, n_jobs)
    names = {**estimator.model_.roles, **roles.by_role()}
    names = {role: own for role, own in names.items() if own != ("",)}
    if "target" not in names:
        raise UsageError(f"{model} does not say which column it predicts; pass --target.")
    if "event" in names and not isinstance(estimator, sw.BoostSurvival):
        raise UsageError(f"--event has no meaning for {model}, which is not a survival model.")
    examples = read_for(estimator.model_, table, names, reading, roles.drop_unlabelled)
    with speaking_of_flags():
        scores = scoring.score(estimator, examples, metrics)
    terminal.tell(*examples.notes)
    if report:
        from slopewood.cli import report as sections

        sections.write(report, model, estimator, examples, scores)
    if as_json:
        terminal.show_json({"target": names["target"], **scores.to_json()})
    else:
        scores.show(f"Scores on the {len(examples):,} rows of {table.name}")
