// The classification lesson, put together.

import { control } from "./controls.js";
import { datasetView } from "./datasets.js";
import { diagramView } from "./diagram.js";
import { el } from "./dom.js";
import { exerciseView } from "./exercises.js";
import { lossView } from "./losses.js";
import { mapsView } from "./map.js";
import { panelsView } from "./panels.js";
import { shareView } from "./share.js";

const MODEL_SETTINGS = [
  "depth",
  "learning_rate",
  "trees",
  "subsample",
  "newton",
  "rotate_trees",
  "leaves",
];

export function planeView(store) {
  const data = el(
    "section",
    { class: "card data", "aria-label": "Data" },
    datasetView(store),
    control(store, "noise"),
    control(store, "rotation"),
    control(store, "seed"),
  );
  const model = el(
    "section",
    { class: "card model", "aria-label": "Model" },
    MODEL_SETTINGS.map((name) => control(store, name)),
  );
  const side = el(
    "div",
    { class: "side" },
    lossView(store),
    !store.isSavedPage && exerciseView(store),
  );
  const node = el(
    "div",
    { class: "plane" },
    mapsView(store),
    el("div", { class: "sidebar" }, data, model, shareView(store)),
    side,
    panelsView(store),
    diagramView(store),
  );
  store.on("run", () => node.classList.toggle("paired", store.run.models.length > 1));
  return node;
}
