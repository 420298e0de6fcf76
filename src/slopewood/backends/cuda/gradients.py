"""The rows' gradients and Hessians, stored as (outputs, rows, 2), and sampling by them."""

import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood._runtime.jit import inline_jit, specialise
from slopewood.backends.cuda import device
from slopewood.backends.cuda.blocks import block_reduce, rows_per_task, task_bounds
from slopewood.backends.cuda.device import THREADS, Buffer, DeviceArray, Kernel, cuda
from slopewood.losses.base import Labels, Loss, Pointwise, exp
from slopewood.losses.classification import softmax_derivatives
from slopewood.tree.sampling import RowSampling, mvs_scales, mvs_stride, mvs_weight


class RowValues(NamedTuple):
    """A value for each row, or one value for all rows."""

    values: Floats
    step: int  # 0 if there is one value, else 1

    @classmethod
    def of(cls, values: Floats | None, default: float) -> "RowValues":
        """Upload the values, or the default if there are none."""
        array = np.full(1, default) if values is None else values
        return cls(device.upload(array), int(values is not None))


@inline_jit
def row_value(by_row: RowValues, row: int) -> float:
    """One row's value."""
    return by_row.values[row * by_row.step]


@inline_jit
def _store(pairs: Floats, output: int, row: int, grad: float, hess: float, weight: float) -> None:
    pairs[output, row, 0] = weight * grad if weight > 0 else 0.0
    pairs[output, row, 1] = weight * hess if weight > 0 else 0.0


@inline_jit
def _target(targets: Floats, margins: Floats, output: int, row: int) -> float:
    return targets[output * len(targets) // len(margins), row]


_derivatives: Any = None  # `specialise` binds this in each copy of `_pointwise`


def _pointwise(
    targets: Floats, margins: Floats, settings: Floats, weight: RowValues, pairs: Floats
) -> None:
    row = cuda.grid(1)
    for output in range(len(margins) if row < pairs.shape[1] else 0):
        y = _target(targets, margins, output, row)
        margin = margins[output, row]
        grad, hess = _derivatives(y, margin, settings[output, 0], settings[output, 1])
        _store(pairs, output, row, grad, hess, row_value(weight, row))


@cache
def _pointwise_kernel(derivatives: Callable[..., Any]) -> Kernel:
    name = derivatives.__name__
    return Kernel(specialise(_pointwise, name, derivatives, _derivatives=derivatives))


@Kernel
def _multiclass(targets: Floats, margins: Floats, weight: RowValues, pairs: Floats) -> None:
    row = cuda.grid(1)
    n_classes = len(margins)
    if row < pairs.shape[1]:
        top = margins[0, row]
        total = 0.0
        for k in range(n_classes):
            top = max(top, margins[k, row])
        for k in range(n_classes):
            pairs[k, row, 0] = exp(margins[k, row] - top)
            total += pairs[k, row, 0]
        for k in range(n_classes):
            target = targets[k, row] if len(targets) > 1 else 1.0 if targets[0, row] == k else 0.0
            grad, hess = softmax_derivatives(target, pairs[k, row, 0] / total, n_classes)
            _store(pairs, k, row, grad, hess, row_value(weight, row))


@Kernel
def _take_residuals(targets: Floats, margins: Floats, residuals: Floats) -> None:
    row = cuda.grid(1)
    for output in range(len(margins) if row < residuals.shape[1] else 0):
        residuals[output, row] = _target(targets, margins, output, row) - margins[output, row]


@Kernel
def _sum_roots(residuals: Floats, weight: RowValues, task_rows: int, sums: Floats) -> None:
    """Take weighted sums of the square roots of the absolute residuals, by task and output."""
    scratch = cuda.shared.array(THREADS, np.float64)
    task, output = divmod(cuda.blockIdx.x, len(residuals))
    start, stop = task_bounds(residuals.shape[1], task, task_rows)
    total = 0.0
    for row in range(start + cuda.threadIdx.x, stop, THREADS):
        total += math.sqrt(abs(residuals[output, row])) * row_value(weight, row)
    total = block_reduce(total, False, scratch)
    if cuda.threadIdx.x == 0:
        sums[cuda.blockIdx.x] = total


@Kernel
def _summarise(pairs: Floats, task_rows: int, stride: int, width: int, found: Floats) -> None:
    """Fill (outputs, width, 2) with each task's largest values, and then evenly spaced rows."""
    scratch = cuda.shared.array(THREADS, np.float64)
    task, output = divmod(cuda.blockIdx.x, len(pairs))
    start, stop = task_bounds(pairs.shape[1], task, task_rows)
    thread = cuda.threadIdx.x
    grad = hess = 0.0
    for row in range(start + thread, stop, THREADS):
        grad, hess = max(grad, abs(pairs[output, row, 0])), max(hess, abs(pairs[output, row, 1]))
    grad, hess = block_reduce(grad, True, scratch), block_reduce(hess, True, scratch)
    if thread == 0:
        at = 2 * (output * width + task)
        found[at], found[at + 1] = grad, hess
    for index in range(-(-start // stride) + thread, -(-stop // stride), THREADS):
        at = 2 * (output * width + cuda.gridDim.x // len(pairs) + index)
        for part in range(2):
            found[at + part] = pairs[output, index * stride, part]


@Kernel
def _draw_by_gradient(
    pairs: Floats, grad_scale: float, hess_scale: float, key: int, weights: Floats, drawn: Floats
) -> None:
    row = cuda.grid(1)
    if row < pairs.shape[1]:
        squared_norm = 0.0
        for output in range(len(pairs)):
            grad, hess = pairs[output, row, 0] * grad_scale, pairs[output, row, 1] * hess_scale
            squared_norm = squared_norm + grad * grad + hess * hess
        weight = weights[row] = mvs_weight(squared_norm, key, row)
        for output in range(len(pairs)):
            _store(drawn, output, row, pairs[output, row, 0], pairs[output, row, 1], weight)


class Gradients:
    """The training rows' weighted derivatives, for a loss that is `Pointwise` or `Softmax`."""

    def __init__(self, loss: Loss, labels: Labels, margin: DeviceArray) -> None:
        self._loss = loss
        self._margin = margin
        self._n_rows = len(labels)
        self.total_weight = len(labels) if labels.weight is None else labels.weight.sum()
        self._task_rows = rows_per_task(len(labels))
        self._n_tasks = -(-len(labels) // self._task_rows)
        self._found = Buffer(np.float64)
        self.weight = RowValues.of(labels.weight, 1.0)
        self.pairs = device.empty((loss.n_outputs, len(labels), 2), np.float64)
        targets = loss.targets(labels) if isinstance(loss, Pointwise) else labels.y
        self._targets = device.upload(targets)
        settings = loss.settings(labels) if isinstance(loss, Pointwise) else np.empty((0, 2))
        self._settings = settings.astype(np.float64)
        self._uploaded_settings = device.upload(self._settings)

    @cached_property
    def residuals(self) -> DeviceArray:
        """The residuals at the last call of `compute`, if the loss needs them."""
        return device.empty(self.pairs.shape[:2], np.float64)

    def compute(self) -> None:
        """Fill `pairs` from the margins."""
        loss = self._loss
        n_rows = self._n_rows
        targets, margin = self._targets, self._margin
        if not isinstance(loss, Pointwise):
            _multiclass.each(n_rows, targets, margin, self.weight, self.pairs)
            return
        if loss.is_smoothed or loss.refit_levels is not None:
            _take_residuals.each(n_rows, targets, margin, self.residuals)
        if loss.is_smoothed:
            shape = self._n_tasks, loss.n_outputs
            n_sums = math.prod(shape)
            sums = self._found.reserve(n_sums)
            _sum_roots.launch(n_sums, self.residuals, self.weight, self._task_rows, sums)
            self._settings[:, 1] = (device.read(sums, shape).sum(axis=0) / self.total_weight) ** 2
            device.write(self._uploaded_settings, self._settings)
        run = _pointwise_kernel(type(loss).derivatives)
        run.each(n_rows, targets, margin, self._uploaded_settings, self.weight, self.pairs)

    def summarise(self, pairs: DeviceArray, stride: int) -> tuple[Floats, Floats]:
        """The largest absolute values as (outputs, tasks, 2), and every `stride`-th row."""
        n_tasks = self._n_tasks
        n_outputs = self._loss.n_outputs
        width = n_tasks + -(-self._n_rows // stride)
        found = self._found.reserve(2 * n_outputs * width)
        _summarise.launch(n_tasks * n_outputs, pairs, self._task_rows, stride, width, found)
        both = device.read(found, (n_outputs, width, 2))
        return both[:, :n_tasks].copy(), both[:, n_tasks:].copy()

    @cached_property
    def _drawn(self) -> tuple[DeviceArray, DeviceArray]:
        return device.empty((self._n_rows,), np.float64), device.empty(self.pairs.shape, np.float64)

    def draw_by_gradient(self, sampling: RowSampling) -> tuple[RowValues, DeviceArray]:
        """Weights that are positive in the drawn rows, and the pairs multiplied by them."""
        max_abs, sample = self.summarise(self.pairs, mvs_stride(self._n_rows))
        grad_scale, hess_scale = mvs_scales(
            max_abs.max(axis=(0, 1)), np.moveaxis(sample, 2, 0), sampling.share
        )
        weights, drawn = self._drawn
        _draw_by_gradient.each(
            self._n_rows, self.pairs, grad_scale, hess_scale, sampling.key, weights, drawn
        )
        return RowValues(weights, step=1), drawn
