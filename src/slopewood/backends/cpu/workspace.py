"""The memory that finding splits needs, allocated once for a fit."""

from collections.abc import Sequence

import numpy as np

from slopewood.arrays import Ints, aligned_zeros
from slopewood.backends.cpu.bins import (
    PANEL,
    TILE,
    Bins,
    DenseBins,
    PanelBins,
    SkewedBins,
    SparseBins,
    count_bins,
    tile_starts,
)
from slopewood.backends.cpu.categories import MOST_BINS
from slopewood.backends.cpu.histogram import AHEAD, Histograms
from slopewood.backends.cpu.jobs import JOB, MOST_JOBS, PARTS_PER_THREAD, Plan
from slopewood.backends.cpu.packing import CHUNK
from slopewood.backends.cpu.search import Search
from slopewood.data.features import Feature
from slopewood.errors import ParameterError
from slopewood.growth.frontier import Policy
from slopewood.growth.split import SPLIT

_KEPT_BYTES = 2**28  # beyond this, histograms are rebuilt instead of kept for subtraction
_MOST_SYMMETRIC_BYTES = 2**33
_MESSAGE_BYTES = 2**26


def _count_slots(policy: Policy, n_train: int, least_kept_rows: int, histogram_bytes: int) -> int:
    if not policy.is_symmetric:
        return min(
            policy.max_leaves,
            n_train // least_kept_rows + 1,
            _KEPT_BYTES // histogram_bytes + 1,
            1024,
        )
    n_slots = min(policy.max_leaves, 2 ** (policy.max_depth - 1))
    if n_slots * histogram_bytes > _MOST_SYMMETRIC_BYTES:
        raise ParameterError(
            f"growth='symmetric' with max_depth={policy.max_depth} needs "
            f"{n_slots * histogram_bytes / 2**30:.0f} GiB of histograms for this table; the limit "
            f"is {_MOST_SYMMETRIC_BYTES // 2**30}. Lower max_depth or max_bins."
        )
    return n_slots


def _longest_panel(starts: Ints, panel_tiles: int) -> int:
    return int(np.diff(np.append(starts[::panel_tiles], starts[-1])).max())


def narrowed(
    plan: Plan, histograms: Histograms, search: Search, features: Ints
) -> tuple[Histograms, Search]:
    """The same memory for some of the features, or for all if those few would need more."""
    n_bins = search.n_bins[features]
    starts, n_planes = tile_starts(n_bins), histograms.n_planes
    panel_size = _longest_panel(starts, plan.panel_tiles) * histograms.bin_size * n_planes
    if starts[-1] > histograms.tile_starts[-1] or panel_size > plan.scratch_size:
        return histograms, search
    n_numeric = int(np.searchsorted(features, search.n_numeric))
    own = Search(features, search.columns[features], n_bins, n_numeric, *search[4:])
    return histograms._replace(tile_starts=starts), own


def new_workspace(
    features: Sequence[Feature],
    bins: Bins,
    n_train: int,
    policy: Policy,
    counts_rows: bool,
    n_planes: int,
    has_extras: bool,
    n_threads: int,
    exchange: int,
) -> tuple[Plan, Histograms, Search]:
    """Lay out one pool: slots, then parts, then each thread's panel and its spare tiles."""
    starts, bin_size = tile_starts(count_bins(features)), TILE * (2 + counts_rows)
    n_tiles, n_bins = len(starts) - 1, int(starts[-1])
    is_dense = isinstance(bins, DenseBins | PanelBins)
    panel_tiles = PANEL // TILE if is_dense else max(n_tiles, 1)
    panel_bins = _longest_panel(starts, panel_tiles)
    size, scratch_size = n_bins * bin_size * n_planes, panel_bins * bin_size * n_planes
    spare_size = (n_planes + 2) * (int(np.diff(starts).max(initial=3)) + 3) * bin_size
    # Subtraction pays once filling the larger child costs more than passing over the histogram.
    row_cells = (
        len(bins.cells) / n_train if isinstance(bins, SparseBins | SkewedBins) else len(features)
    )
    least_kept_rows = int(2 * n_bins * TILE / max(row_cells, 1)) + 1 if is_dense else 1
    n_slots = _count_slots(policy, n_train, least_kept_rows, 8 * max(size, 1))
    n_parts = PARTS_PER_THREAD * n_threads * (n_threads > 1)
    n_jobs = min(MOST_JOBS, policy.max_leaves)
    if exchange:
        n_jobs = min(n_jobs, max(_MESSAGE_BYTES // (8 * max(size, 1)), 2))
        n_parts += n_jobs
    scratch_start = (n_slots + n_parts) * size
    spare_start = scratch_start + n_threads * scratch_size
    plan = Plan(
        jobs=np.zeros(n_jobs, JOB),
        parts=np.zeros((n_parts, 2), np.int64),
        owners=np.full(n_slots, -1, np.int64),
        slots=np.zeros(2 * policy.max_leaves, np.int64),
        best=np.zeros((n_threads, 2 * n_jobs + 2), SPLIT),
        starts=np.zeros((n_threads, 16), np.int64),
        histogram_size=size,
        first_part_slot=n_slots,
        scratch_start=scratch_start,
        scratch_size=scratch_size,
        panel_tiles=panel_tiles,
        least_kept_rows=least_kept_rows,
        exchange=exchange,
    )
    histograms = Histograms(
        pool=aligned_zeros(spare_start + n_threads * spare_size, np.float64),
        tile_starts=starts,
        bin_size=bin_size,
        n_planes=n_planes,
        cells=aligned_zeros((n_threads, 2 * panel_bins * TILE), np.int64),
        chunks=np.zeros((n_threads, CHUNK + AHEAD), np.uint32),
    )
    search = Search(
        features=np.arange(len(features)),
        columns=np.array([feature.column for feature in features], np.int64),
        n_bins=count_bins(features),
        n_numeric=sum(feature.edges is not None for feature in features),
        allowed=np.zeros((1 + 2 * n_jobs * has_extras, len(features)), bool),
        keys=np.zeros((n_threads, MOST_BINS)),
        orders=np.zeros((n_threads, TILE, MOST_BINS), np.int64),
        spare_starts=spare_start + spare_size * np.arange(n_threads),
    )
    return plan, histograms, search
