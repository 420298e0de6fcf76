// What single trees add to the margin: the first five and the selected one, on one colour scale.

import { card, el, setText, signed } from "./dom.js";
import { Surface } from "./surface.js";

const N_FIRST_TREES = 5;

// Counted from 0. Before any tree has been added, the first one is shown.
export function selectedTree(store) {
  return Math.max(store.stage, 1) - 1;
}

export function paintTree(surface, run, model, tree) {
  surface.frame([-run.reach, run.reach], [-run.reach, run.reach]);
  surface.image(model.outputs[tree], run.side);
}

function panelRow(store, index) {
  const model = () => store.run.models[index];
  const picture = (label, tree) =>
    new Surface(store, { "aria-label": label }, (surface) => {
      if (model()) paintTree(surface, store.run, model(), tree());
    });
  const first = Array.from({ length: N_FIRST_TREES }, (_, tree) => {
    const surface = picture(`Output of tree ${tree + 1}`, () => tree);
    const node = el("figure", {}, surface.node, el("figcaption", {}, `Tree ${tree + 1}`));
    node.addEventListener("click", () => store.scrub(tree + 1));
    return { surface, node };
  });
  const selected = picture("Output of the selected tree", () => selectedTree(store));
  const caption = el("figcaption");
  const heading = el("p", { class: "note" });
  const figures = first.map((panel) => panel.node);
  figures.push(el("figure", { class: "selected" }, selected.node, caption));
  const node = el("div", { hidden: index > 0 }, heading, el("div", { class: "row" }, figures));

  store.on("run", () => {
    node.hidden = !model();
    setText(heading, store.run.models.length > 1 ? `With ${model().leaves} leaves` : "");
    first.forEach((panel) => panel.surface.draw());
  });
  store.on("stage", () => {
    first.forEach((panel, tree) => panel.node.classList.toggle("later", tree >= store.stage));
    setText(caption, `Selected: ${selectedTree(store) + 1}`);
    selected.draw();
  });
  return node;
}

export function panelsView(store) {
  const ends = [el("span"), el("span")];
  store.on("run", () => {
    setText(ends[0], signed(-store.run.outputLimit, 2));
    setText(ends[1], signed(store.run.outputLimit, 2));
  });
  return card(
    "panels",
    "What each tree adds to the margin: learning rate × output",
    el("div", { class: "scale" }, ends[0], el("span", { class: "ramp" }), ends[1]),
    [0, 1].map((index) => panelRow(store, index)),
  );
}
