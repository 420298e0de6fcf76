// The selected tree as a diagram. Choosing a node shows its region and its arithmetic.

import { condition, explainNode } from "./arithmetic.js";
import { button, el, refill, setText, signed } from "./dom.js";
import { paintTree, selectedTree } from "./panels.js";
import { HAIRLINE, Surface } from "./surface.js";
import { rampColour } from "./theme.js";

const FAR = 3; // Past the map's corners at any rotation.

// Nodes level by level, each with its box in the tree's axes and its place across the page.
function layOut(root) {
  const places = [];
  let nLeaves = 0;
  function visit(node, level, low, high, parent) {
    const place = { node, level, low, high, parent };
    places.push(place);
    if (node.left) {
      const left = visit(node.left, level + 1, low, high.with(node.axis, node.threshold), place);
      const right = visit(node.right, level + 1, low.with(node.axis, node.threshold), high, place);
      place.column = (left.column + right.column) / 2;
    } else place.column = nLeaves++;
    return place;
  }
  visit(root, 0, [-FAR, -FAR], [FAR, FAR], null);
  places.sort((a, b) => a.level - b.level || a.column - b.column);
  return { places, nLeaves, depth: places.at(-1).level };
}

// The width, in columns, that a node can take without touching its neighbours or the edges.
function roomFor({ places, nLeaves }, i) {
  const { level, column } = places[i];
  const gaps = [places[i - 1], places[i + 1]]
    .filter((other) => other?.level === level)
    .map((other) => Math.abs(other.column - column));
  return Math.min(2 * column + 1, 2 * (nLeaves - column) - 1, ...gaps);
}

function paintNode(surface, { run, tree, layout, chosen }, i) {
  const { context, theme, em } = surface;
  const { node, column, level } = layout.places[i];
  const [x, y] = [surface.x(column), surface.y(-level)];
  const room = (roomFor(layout, i) * surface.box.width) / layout.nLeaves - 2;
  const text = node.left ? condition(tree, node, 2) : signed(node.intercept ?? node.value, 2);
  const needed = (0.5 * text.length + 0.9) * em;
  const width = needed <= room ? needed : Math.max(2, Math.min(room, 0.9 * em));
  const height = (needed <= room ? 1.6 : 0.9) * em;
  const box = (grow, colour) => {
    context.beginPath();
    const corner = (node.left ? height / 2 : 3) + grow;
    const [left, top] = [x - width / 2 - grow, y - height / 2 - grow];
    context.roundRect(left, top, width + 2 * grow, height + 2 * grow, corner);
    context.fillStyle = colour;
    context.fill();
  };
  box(i === chosen ? 3 : 1, i === chosen ? theme.accent : theme.muted);
  const share = (node.intercept ?? node.value) / run.outputLimit;
  box(0, node.left ? theme.paper : rampColour(theme, share));
  const strongColour = share > 0 ? "#16202b" : "#fff";
  const colour = !node.left && Math.abs(share) > 0.7 ? strongColour : theme.ink;
  if (needed <= room) surface.text(text, x, y + 1, { colour, weight: 600 });
}

function paintDiagram(surface, view) {
  const { places, nLeaves, depth } = view.layout;
  surface.frame([-0.5, nLeaves - 0.5], [-Math.max(depth, 1), 0], [1.2, 0.2, 1.2, 0.2]);
  const at = ({ column, level }) => [surface.x(column), surface.y(-level)];
  const trace = (path) => {
    for (const place of places.slice(1)) {
      path.moveTo(...at(place.parent));
      path.lineTo(...at(place));
    }
  };
  surface.stroke(trace, surface.theme.muted, HAIRLINE);
  places.forEach((_, i) => paintNode(surface, view, i));
}

function paintRegion(surface, { run, model, index, tree, layout, chosen }) {
  const { node, low, high } = layout.places[chosen];
  const [cos, sin] = [Math.cos(tree.angle), Math.sin(tree.angle)];
  const unturn = ([x, y]) => [cos * x + sin * y, cos * y - sin * x];
  const corners = [low, [high[0], low[1]], high, [low[0], high[1]], low].map(unturn);
  const { context, theme } = surface;
  paintTree(surface, run, model, index);
  context.beginPath();
  context.rect(0, 0, surface.width, surface.height);
  corners.forEach(([x, y], i) => context[i ? "lineTo" : "moveTo"](surface.x(x), surface.y(y)));
  context.globalAlpha = 0.7;
  context.fillStyle = theme.paper;
  context.fill("evenodd");
  context.globalAlpha = 1;
  surface.line(corners, theme.accent, 2);
  if (!node.left) return;
  const split = [low, high].map((end) => unturn(end.with(node.axis, node.threshold)));
  surface.line(split, theme.ink, 2.5, [7, 4]);
}

export function diagramView(store) {
  let view = null;
  const picture = (label, paint) =>
    new Surface(store, { "aria-label": label }, (surface) => paint(surface, view));
  const diagram = picture("Diagram of the selected tree", paintDiagram);
  const region = picture("The chosen node's region and split", paintRegion);
  const title = el("h3", {}, "Inside a tree");
  const position = el("span", { class: "note" });
  const sums = el("div", { class: "sums" });

  function choose(chosen) {
    const { places } = view.layout;
    view.chosen = (chosen + places.length) % places.length;
    setText(position, `Yes goes left. Node ${view.chosen + 1} of ${places.length}`);
    refill(sums, explainNode(view.tree, places[view.chosen].node));
    diagram.draw();
    region.draw();
  }

  diagram.canvas.addEventListener("click", (event) => {
    if (!view) return;
    const distances = view.layout.places.map(({ column, level }) =>
      Math.hypot(diagram.x(column) - event.offsetX, diagram.y(-level) - event.offsetY),
    );
    choose(distances.indexOf(Math.min(...distances)));
  });
  store.on("stage", () => {
    const { run } = store;
    const [model, index] = [run.models.at(-1), selectedTree(store)];
    const tree = model.trees[index];
    view = { run, model, index, tree, layout: layOut(tree.root) };
    const kind = model.leaves === "linear" ? ", with linear leaves" : "";
    setText(title, `Inside tree ${index + 1}${kind}`);
    choose(0);
  });

  const step = (label, by) => button(label, () => view && choose(view.chosen + by));
  const buttons = el("div", {}, step("Previous node", -1), " ", step("Next node", 1));
  const node = el(
    "section",
    { class: "card inside", "aria-label": "Inside the selected tree" },
    el("div", { class: "heading" }, title, position, buttons),
    el("div", { class: "diagram" }, diagram.node),
    el("div", { class: "node" }, region.node, sums),
  );
  // Sized by the depth allowed, not the depth reached, so that scrubbing moves nothing.
  store.on("run", () => {
    node.style.setProperty("--depth", store.run.settings.depth);
    node.classList.toggle("deep", store.run.settings.depth > 2);
  });
  return node;
}
