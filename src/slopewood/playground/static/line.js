// The regression lesson: the running sum above, the residuals and the next tree below.

import { control } from "./controls.js";
import { clamp, decimal, el, setText } from "./dom.js";
import { LEAF_NAMES } from "./map.js";
import { shareView } from "./share.js";
import { HAIRLINE, Surface, ticks } from "./surface.js";
import { CLASS_COLOURS } from "./theme.js";
import { transportView } from "./transport.js";

const LINE_SETTINGS = ["depth", "learning_rate", "guard", "outlier_x", "outlier_y"];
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

function paintSum(surface, session, model) {
  const { run, stage, theme } = session;
  paintBackdrop(surface, run, run.yRange);
  paintStalks(surface, run, run.y, model.residuals[stage]);
  paintCurve(surface, run, model.curves[stage], SUM_COLOUR, 3);
  const [x, y] = outlierAt(session);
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

function letOutlierBeDragged(session, surface) {
  const { canvas } = surface;
  const names = ["outlier_x", "outlier_y"];
  function isOver(event) {
    if (!surface.dataAt || !names.every((name) => session.canChange(name))) return false;
    const [x, y] = outlierAt(session);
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
    const ranges = [session.run.xRange, session.run.yRange];
    const texts = surface.dataAt(event).map((at, i) => String(+clamp(at, ...ranges[i]).toFixed(1)));
    session.set({ outlier_x: texts[0], outlier_y: texts[1] });
  });
  session.on("settings", () => surface.draw());
}

function lineCard(session, leaves, index) {
  const model = () => session.run.models[index];
  const picture = (label, paint) =>
    new Surface(session, { "aria-label": `${LEAF_NAMES[leaves]}: ${label}` }, (surface) =>
      paint(surface, session, model()),
    );
  const sum = picture("the points and the running sum", paintSum);
  const residuals = picture("the residuals and the next tree", paintResiduals);
  letOutlierBeDragged(session, sum);
  const [sumCaption, nextCaption] = [el("span"), el("span")];
  const error = el("strong", { "data-loss": `${leaves} training` });
  const edge = el("strong", { "data-edge": leaves });
  const edgeCaption = el("span");

  session.on("stage", () => {
    const { run, stage } = session;
    setText(sumCaption, `Running sum: the mean + ${stage} ${stage === 1 ? "tree" : "trees"}`);
    const next = stage < run.stages ? ", and the next tree's step" : " after the last tree";
    setText(nextCaption, `Residuals${next}`);
    setText(error, decimal(model().errors[stage], 4));
    setText(edgeCaption, `prediction at x = ${run.xRange[1]}`);
    setText(edge, decimal(model().curves[stage].at(-1), 2));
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
    { class: "card", "aria-label": LEAF_NAMES[leaves] },
    el("h3", {}, LEAF_NAMES[leaves]),
    el(
      "div",
      { class: "numbers" },
      el("div", {}, el("span", {}, "training RMSE"), error),
      el("div", {}, edgeCaption, edge),
    ),
    figure("sum", sumCaption, sum),
    figure("next", nextCaption, residuals),
  );
}

export function lineView(session) {
  const controls = LINE_SETTINGS.map((name) => control(session, name));
  const settings = el("section", { class: "card model", "aria-label": "Model" }, controls);
  const cards = Object.keys(LEAF_NAMES).map((leaves, index) => lineCard(session, leaves, index));
  return el(
    "div",
    { class: "line" },
    el("div", { class: "sidebar" }, settings, shareView(session)),
    el("div", { class: "pictures" }, transportView(session), cards),
  );
}
