// The classification lesson, put together.

import { control } from "./controls.js";
import { OWN_DATASET, datasetView } from "./datasets.js";
import { diagramView } from "./diagram.js";
import { el } from "./dom.js";
import { exerciseView } from "./exercises.js";
import { lossView } from "./losses.js";
import { mapsView } from "./map.js";
import { panelsView } from "./panels.js";
import { shareView } from "./share.js";
import { transportView } from "./transport.js";

const MODEL_SETTINGS = [
  "depth",
  "learning_rate",
  "trees",
  "subsample",
  "newton",
  "rotate_trees",
  "leaves",
];

export function planeView(session) {
  const data = el(
    "section",
    { class: "card data", "aria-label": "Data" },
    datasetView(session),
    control(session, "noise", () => session.settings.dataset !== OWN_DATASET),
    control(session, "rotation"),
    control(session, "seed"),
  );
  const model = el(
    "section",
    { class: "card model", "aria-label": "Model" },
    MODEL_SETTINGS.map((name) => control(session, name)),
  );
  const side = el(
    "div",
    { class: "side" },
    lossView(session),
    !session.offline && exerciseView(session),
  );
  const node = el(
    "div",
    { class: "plane" },
    el("div", { class: "sidebar" }, data, model, shareView(session)),
    el(
      "div",
      { class: "pictures" },
      transportView(session),
      mapsView(session),
      side,
      panelsView(session),
      diagramView(session),
    ),
  );
  session.on("run", () => node.classList.toggle("paired", session.run.models.length > 1));
  return node;
}
