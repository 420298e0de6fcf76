// The line where the probability is one half, by marching squares over the map's grid.

import { MIDDLE_LEVEL } from "./theme.js";

export function traceBoundary(path, levels, side, size) {
  const cell = size / (side - 1);
  const half = MIDDLE_LEVEL + 0.5;
  const crossings = [];

  function cross(from, to, x, y, dx, dy) {
    if (from > half === to > half) return;
    const share = (half - from) / (to - from);
    crossings.push((x + share * dx) * cell, (y + share * dy) * cell);
  }

  for (let y = 0; y < side - 1; y++) {
    for (let x = 0; x < side - 1; x++) {
      const i = y * side + x;
      const nAbove =
        (levels[i] > half) +
        (levels[i + 1] > half) +
        (levels[i + side] > half) +
        (levels[i + side + 1] > half);
      if (nAbove === 0 || nAbove === 4) continue;
      crossings.length = 0;
      cross(levels[i], levels[i + 1], x, y, 1, 0);
      cross(levels[i + 1], levels[i + side + 1], x + 1, y, 0, 1);
      cross(levels[i + side], levels[i + side + 1], x, y + 1, 1, 0);
      cross(levels[i], levels[i + side], x, y, 0, 1);
      for (let k = 0; k < crossings.length; k += 4) {
        path.moveTo(crossings[k], crossings[k + 1]);
        path.lineTo(crossings[k + 2], crossings[k + 3]);
      }
    }
  }
}
