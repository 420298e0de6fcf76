"""Handing work to the device that was asked for. Only "cuda" imports its back end."""

from collections.abc import Sequence
from typing import Any

from slopewood.arrays import Floats
from slopewood.data.frames import is_on_gpu
from slopewood.data.table import Source, Table, open_source
from slopewood.losses.base import Loss, Pointwise
from slopewood.losses.classification import Softmax
from slopewood.losses.user import UserLoss
from slopewood.model.ensemble import Ensemble
from slopewood.params.conflicts import require_cpu
from slopewood.params.declare import check_values
from slopewood.params.shared import Params
from slopewood.predict.predictor import Predictor
from slopewood.threads import Team

LEAST_COPIED_CELLS = 2**20


def _require_gpu() -> None:
    from slopewood.backends.cuda.device import require_gpu

    require_gpu()


def uses_gpu(params: Params, tables: Sequence[Table] = ()) -> bool:
    """If so, make sure that there is one, and that it can take these tables."""
    if params.device == "cpu":
        return False
    check_values(params)  # `set_params` checks nothing, and prediction may come next
    for table in tables:
        if table.sparse is not None:
            require_cpu(params, "a sparse X")
        if table.is_spilled:
            require_cpu(params, "a fit that streams its table from disk")
    _require_gpu()
    return True


def check_fit(params: Params, loss: Loss, tables: Sequence[Table], owner: str) -> None:
    """Refuse a fit that the device cannot do, before any work."""
    if not isinstance(loss, Pointwise | Softmax):
        require_cpu(params, "a custom loss" if isinstance(loss, UserLoss) else owner)
    uses_gpu(params, tables)


def open_table(X: Any, params: Params) -> Source:
    """Recognise a table, on the host or on the GPU that is in use."""
    if params.device == "cpu" or not is_on_gpu(X):
        return open_source(X)
    _require_gpu()
    from slopewood.backends.cuda.cells import open_resident

    return open_resident(X)


def for_training(source: Source, params: Params) -> Source:
    """The same table. The GPU profiles a large array sooner than the host would."""
    if params.device == "cpu" or source.n_rows * source.n_columns < LEAST_COPIED_CELLS:
        return source
    _require_gpu()
    from slopewood.backends.cuda.cells import with_copy

    return with_copy(source)


def on_host(given: Any) -> Any:
    """What comes with each row, such as its target, which the host must check."""
    if given is None or not is_on_gpu(given):
        return given
    _require_gpu()
    from slopewood.backends.cuda.cells import host_copy

    return host_copy(given)


def add_trees(
    params: Params, ensemble: Ensemble, margin: Floats, table: Table, team: Team | None = None
) -> None:
    """Add the trees' outputs for a table to `margin`, on a running team if there is one."""
    if uses_gpu(params, [table]):
        from slopewood.backends.cuda import predict

        predict.add_trees(ensemble, margin, table)
    elif team:
        Predictor.of(ensemble).add_with(team.board, team.size, margin, table)
    else:
        Predictor.of(ensemble).add_to(margin, table, params.n_jobs)


def gpu_sweeper(plan: Any, background: Floats) -> Any:
    """What `explain` calls in place of its own threads."""
    from slopewood.backends.cuda.shapley import DeviceSweeper
    from slopewood.explain import sweep

    return DeviceSweeper(sweep, plan, background)
