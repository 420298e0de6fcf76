"""Sending work to the CPU or the GPU. The CUDA back end is imported only for device="cuda"."""

from collections.abc import Sequence
from typing import Any

from slopewood._runtime.arrays import Floats
from slopewood._runtime.parallel import ThreadPool
from slopewood.config.declaration import check_value
from slopewood.config.resolve import Config, require_cpu
from slopewood.data.readers import is_on_gpu
from slopewood.data.table import Table, TableSource, open_source
from slopewood.losses.base import Loss, Pointwise
from slopewood.losses.classification import Softmax
from slopewood.losses.custom import UserLoss
from slopewood.predict.predictor import Predictor

MIN_COPIED_CELLS = 2**20


def _require_gpu() -> None:
    from slopewood.backends.cuda.device import require_gpu

    require_gpu()


def uses_gpu(device: str, tables: Sequence[Table] = ()) -> bool:
    """Whether the device is a GPU. If so, check that there is one, and that it takes the tables."""
    if device == "cpu":
        return False
    # `set_params` checks no values, and a prediction may come straight after it.
    check_value(Config.__dataclass_fields__["device"], device)
    for table in tables:
        if table.sparse is not None:
            require_cpu(device, "a sparse X")
        if table.is_on_disk:
            require_cpu(device, "a fit that streams its table from disk")
    _require_gpu()
    return True


def check_fit(config: Config, loss: Loss, tables: Sequence[Table]) -> None:
    """Refuse a fit that the device cannot do, before any work."""
    if not isinstance(loss, Pointwise | Softmax):
        require_cpu(config.device, "a custom loss" if isinstance(loss, UserLoss) else config.owner)
    uses_gpu(config.device, tables)


def open_table(X: Any, device: str) -> TableSource:
    """Recognise a table, on the host or on the GPU that is in use."""
    if device == "cpu" or not is_on_gpu(X):
        return open_source(X)
    _require_gpu()
    from slopewood.backends.cuda.binning import open_device_table

    return open_device_table(X)


def for_training(source: TableSource, device: str) -> TableSource:
    """Copy a large array to the GPU now, as the GPU profiles it faster than the host."""
    if device == "cpu" or source.n_rows * source.n_columns < MIN_COPIED_CELLS:
        return source
    _require_gpu()
    from slopewood.backends.cuda.binning import with_copy

    return with_copy(source)


def on_host(given: Any) -> Any:
    """Copy an argument such as `y` from the GPU, if it is there, so the host can check it."""
    if given is None or not is_on_gpu(given):
        return given
    _require_gpu()
    from slopewood.backends.cuda.binning import host_copy

    return host_copy(given)


def add_trees(
    predictor: Predictor,
    margin: Floats,
    table: Table,
    device: str,
    threads: ThreadPool | int | None,
) -> None:
    """Add the trees' outputs for a table to `margin`. `threads` is a running pool, or `n_jobs`."""
    if uses_gpu(device, [table]):
        from slopewood.backends.cuda import predict

        predict.add_trees(predictor.ensemble, margin, table)
    elif isinstance(threads, ThreadPool):
        predictor.add_with(threads.queue, threads.size, margin, table)
    else:
        predictor.add_to(margin, table, threads)


def gpu_sweeper(plan: Any, background: Floats) -> Any:
    """The function that computes SHAP values on the GPU, in place of the CPU's threads."""
    from slopewood.backends.cuda.shap import DeviceSweeper
    from slopewood.explain import tree_shap

    return DeviceSweeper(tree_shap, plan, background)
