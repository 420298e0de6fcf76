// The regression lesson: the running sum above, the residuals and the next tree below.

import { control } from "./controls.js";
import { clamp, decimal, el, setText } from "./dom.js";
import { LEAF_NAMES } from "./map.js";
import { linkOpensOnLine } from "./memory.js";
import { shareView } from "./share.js";
import { HAIRLINE, Surface, ticks } from "./surface.js";
import { CLASS_COLOURS } from "./theme.js";

const LINE_SETTINGS = ["depth", "learning_rate", "guard", "outlier_x", "outlier_y"];
const CONSTANT_START = "Without the guard, the first tree has no slopes. Step forward to see some.";
const [SUM_COLOUR, NEXT_COLOUR] = CLASS_COLOURS;

// The axes, with shading wherever there are no data. Later drawing stays inside them.
function paintBackdrop(surface, run, yRange) {
  const { context, theme, em } = surface;
  surface.frame(run.xRange, yRange, [0.5, 0.7, 1.5, 2.1]);
  const zones = [
    [run.xRange[0], Math.min(...run.x)],
    [Math.max(...run.x), run.xRange[1]],
  ];
  for (const [left, right] of zones.map((zone) => zone.map(surface.x))) {
    context.fillStyle = theme.shade;
    context.fillRect(left, surface.box.top, right - left, surface.box.height);
    const bottom = surface.box.top + surface.box.height;
    if (right - left > 4 * em) surface.text("no data", (left + right) / 2, bottom - 0.8 * em);
  }
  surface.axes(ticks(...run.xRange, 5), ticks(...yRange, 5));
}

function paintCurve(surface, run, values, ...style) {
  const [low, high] = run.xRange;
  const points = Array.from(values, (y, i) => [low + ((high - low) * i) / (values.length - 1), y]);
  surface.context.save();
  surface.clipToFrame();
  surface.line(points, ...style);
  surface.context.restore();
}

// Each point, on a stalk as long as its residual.
function paintStalks(surface, run, heights, residuals) {
  surface.context.save();
  surface.clipToFrame();
  run.x.forEach((x, row) => {
    const stalk = [heights[row], heights[row] - residuals[row]].map((y) => [x, y]);
    surface.line(stalk, surface.theme.muted, HAIRLINE);
    surface.disc(surface.x(x), surface.y(heights[row]), 0.17 * surface.em, surface.theme.muted);
  });
  surface.context.restore();
}

function outlierAt({ settings }) {
  return [Number(settings.outlier_x), Number(settings.outlier_y)];
}

function paintSum(surface, store, model) {
  const { run, stage, theme } = store;
  paintBackdrop(surface, run, run.yRange);
  paintStalks(surface, run, run.y, model.residuals[stage]);
  paintCurve(surface, run, model.curves[stage], SUM_COLOUR, 3);
  const [x, y] = outlierAt(store);
  surface.dot(surface.x(x), surface.y(y), 0.3 * surface.em, theme.accent);
  surface.ring(surface.x(x), surface.y(y), 0.7 * surface.em, theme.accent);
}

function paintResiduals(surface, { run, stage, theme }, model) {
  // One scale for all stages and both models, so that the residuals are seen to shrink.
  const reach = 1.1 * Math.max(...model.residuals[0].map(Math.abs));
  paintBackdrop(surface, run, [-reach, reach]);
  surface.line(
    run.xRange.map((x) => [x, 0]),
    theme.muted,
    1,
  );
  paintStalks(surface, run, model.residuals[stage], model.residuals[stage]);
  if (stage < run.stages) paintCurve(surface, run, model.nextTrees[stage], NEXT_COLOUR, 3);
}

function letOutlierBeDragged(store, surface) {
  const { canvas } = surface;
  const names = ["outlier_x", "outlier_y"];
  function isOver(event) {
    if (!surface.dataAt || !names.every((name) => store.canChange(name))) return false;
    const [x, y] = outlierAt(store);
    return (
      Math.hypot(surface.x(x) - event.offsetX, surface.y(y) - event.offsetY) < 1.5 * surface.em
    );
  }
  let held = false;
  canvas.addEventListener("pointerdown", (event) => {
    held = isOver(event);
    if (held) canvas.setPointerCapture(event.pointerId);
  });
  // A finger on the outlier drags it. Anywhere else it scrolls the page.
  canvas.addEventListener("touchstart", (event) => held && event.preventDefault(), {
    passive: false,
  });
  canvas.addEventListener("pointermove", (event) => {
    canvas.style.cursor = isOver(event) ? "grab" : "";
    if (!canvas.hasPointerCapture(event.pointerId)) return;
    const ranges = [store.run.xRange, store.run.yRange];
    const texts = surface.dataAt(event).map((at, i) => String(+clamp(at, ...ranges[i]).toFixed(1)));
    store.set({ outlier_x: texts[0], outlier_y: texts[1] });
  });
  store.on("settings", () => surface.draw());
}

function lineCard(store, leaves, index) {
  const model = () => store.run.models[index];
  const picture = (label, paint) =>
    new Surface(store, { "aria-label": `${LEAF_NAMES[leaves]}: ${label}` }, (surface) =>
      paint(surface, store, model()),
    );
  const sum = picture("the points and the running sum", paintSum);
  const residuals = picture("the residuals and the next tree", paintResiduals);
  letOutlierBeDragged(store, sum);
  const [sumCaption, nextCaption] = [el("span"), el("span")];
  const error = el("strong", { "data-loss": `${leaves} training` });
  const edge = el("strong", { "data-edge": leaves });
  const edgeCaption = el("span");
  const note = el("p", { class: "note" });

  store.on("stage", () => {
    const { run, stage } = store;
    setText(sumCaption, `Running sum: the mean + ${stage} ${stage === 1 ? "tree" : "trees"}`);
    const next = stage < run.stages ? ", and the next tree's step" : " after the last tree";
    setText(nextCaption, `Residuals${next}`);
    setText(error, decimal(model().errors[stage], 4));
    setText(edgeCaption, `prediction at x = ${run.xRange[1]}`);
    setText(edge, decimal(model().curves[stage].at(-1), 2));
    const isUnguarded = leaves === "linear" && run.settings.guard === "off";
    setText(note, isUnguarded && stage <= 1 ? CONSTANT_START : "");
    sum.draw();
    residuals.draw();
  });
  const figure = (name, caption, surface) =>
    el(
      "figure",
      { class: name },
      el("figcaption", {}, el("span", { class: "key" }), caption),
      surface.node,
    );
  return el(
    "section",
    { class: `card ${leaves}`, "aria-label": LEAF_NAMES[leaves] },
    el("h3", {}, LEAF_NAMES[leaves]),
    el(
      "div",
      { class: "numbers" },
      el("div", {}, el("span", {}, "training RMSE"), error),
      el("div", {}, edgeCaption, edge),
    ),
    figure("sum", sumCaption, sum),
    note,
    figure("next", nextCaption, residuals),
  );
}

export function lineView(store) {
  const controls = LINE_SETTINGS.map((name) => control(store, name));
  const settings = el("section", { class: "card model", "aria-label": "Line model" }, controls);
  const cards = Object.keys(LEAF_NAMES).map((leaves, index) => lineCard(store, leaves, index));
  const sidebar = el("div", { class: "sidebar" }, settings, shareView(store));
  const node = el("div", { class: "line" }, cards[0], sidebar, cards[1]);
  // The browser cannot follow the link's anchor itself, because marimo adds the headings later.
  let mustScroll = store.spec.useUrl && linkOpensOnLine();
  store.on("run", () => {
    if (mustScroll) node.parentNode.scrollIntoView();
    mustScroll = false;
  });
  return node;
}
