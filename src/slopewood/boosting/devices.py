"""Handing work to the device that was asked for. Only "cuda" imports its back end."""

from collections.abc import Sequence
from typing import Any

from slopewood._runtime.arrays import Floats
from slopewood._runtime.parallel import ThreadPool
from slopewood.config.declaration import check_values
from slopewood.config.parameters import Params
from slopewood.config.resolve import require_cpu
from slopewood.data.readers import is_on_gpu
from slopewood.data.table import Table, TableSource, open_source
from slopewood.losses.base import Loss, Pointwise
from slopewood.losses.classification import Softmax
from slopewood.losses.custom import UserLoss
from slopewood.model.ensemble import Ensemble
from slopewood.predict.predictor import Predictor

MIN_COPIED_CELLS = 2**20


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
        if table.is_on_disk:
            require_cpu(params, "a fit that streams its table from disk")
    _require_gpu()
    return True


def check_fit(params: Params, loss: Loss, tables: Sequence[Table], owner: str) -> None:
    """Refuse a fit that the device cannot do, before any work."""
    if not isinstance(loss, Pointwise | Softmax):
        require_cpu(params, "a custom loss" if isinstance(loss, UserLoss) else owner)
    uses_gpu(params, tables)


def open_table(X: Any, params: Params) -> TableSource:
    """Recognise a table, on the host or on the GPU that is in use."""
    if params.device == "cpu" or not is_on_gpu(X):
        return open_source(X)
    _require_gpu()
    from slopewood.backends.cuda.binning import open_resident

    return open_resident(X)


def for_training(source: TableSource, params: Params) -> TableSource:
    """The same table. The GPU profiles a large array sooner than the host would."""
    if params.device == "cpu" or source.n_rows * source.n_columns < MIN_COPIED_CELLS:
        return source
    _require_gpu()
    from slopewood.backends.cuda.binning import with_copy

    return with_copy(source)


def on_host(given: Any) -> Any:
    """What comes with each row, such as its target, which the host must check."""
    if given is None or not is_on_gpu(given):
        return given
    _require_gpu()
    from slopewood.backends.cuda.binning import host_copy

    return host_copy(given)


def add_trees(
    params: Params,
    ensemble: Ensemble,
    margin: Floats,
    table: Table,
    thread_pool: ThreadPool | None = None,
) -> None:
    """Add the trees' outputs for a table to `margin`, on a running team if there is one."""
    if uses_gpu(params, [table]):
        from slopewood.backends.cuda import predict

        predict.add_trees(ensemble, margin, table)
    elif thread_pool:
        Predictor.of(ensemble).add_with(thread_pool.queue, thread_pool.size, margin, table)
    else:
        Predictor.of(ensemble).add_to(margin, table, params.n_jobs)


def gpu_sweeper(plan: Any, background: Floats) -> Any:
    """What `explain` calls in place of its own threads."""
    from slopewood.backends.cuda.shap import DeviceSweeper
    from slopewood.explain import tree_shap

    return DeviceSweeper(tree_shap, plan, background)
