// The probability map with the training points: hover to read one, click to add one.

import { traceBoundary } from "./boundary.js";
import { control, lockNote } from "./controls.js";
import { button, buttons, clamp, decimal, el, fill, radios, setText, signed } from "./dom.js";
import { HAIRLINE, Surface } from "./surface.js";
import { CLASS_COLOURS } from "./theme.js";

const HOVER_REACH = 0.07; // In data units, like the next one.
const CURSOR_STEP = 0.05;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const MAP_HELP =
  "Probability map. The arrow keys move a cursor and read the nearest point; Enter adds a point.";

export const LEAF_NAMES = { constant: "Constant leaves", linear: "Linear leaves" };

function className({ file }, label) {
  return file ? `${file.names[2]} = ${file.classes[label]}` : `class ${label}`;
}

function nearestPoint(run, [x, y]) {
  let best = { row: null, distance: HOVER_REACH };
  for (let row = 0; row < run.x.length; row++) {
    const distance = Math.hypot(run.x[row] - x, run.y[row] - y);
    if (distance <= best.distance) best = { row, distance };
  }
  return best.row;
}

// Inside the edges of the map, which leaves the picture its full size.
function paintAxes(surface) {
  const { context, em, width, height, theme } = surface;
  const [left, bottom] = [em, height - em];
  const labels = [-1, 0, 1].flatMap((at) => [
    [decimal(at, 0), surface.x(at), bottom],
    [decimal(at, 0), left, surface.y(at)],
  ]);
  labels.push(["x₁", width - em, bottom], ["x₂", left, em]);
  // No one ink can be read on both class colours.
  context.globalAlpha = 0.7;
  for (const [, x, y] of labels) surface.disc(x, y, 0.75 * em, theme.paper);
  context.globalAlpha = 1;
  for (const label of labels) surface.text(...label, { colour: theme.ink });
}

function paintPoints(surface, run, probabilities, sized) {
  const unit = clamp(surface.width / 480, 0.7, 1.6) * Math.min(1, (600 / run.x.length) ** 0.3);
  const error = (row) => Math.abs(run.labels[row] - probabilities[row]);
  const rows = [...run.labels.keys()];
  // Misclassified points go on top, since the next tree is about them.
  rows.sort((a, b) => (error(a) > 0.5) - (error(b) > 0.5));
  rows.forEach((row) => {
    const label = run.labels[row];
    // Area, not radius, grows with the error.
    const area = sized ? 4 + 52 * error(row) : 11;
    const [x, y, radius] = [surface.x(run.x[row]), surface.y(run.y[row]), unit * Math.sqrt(area)];
    surface.stamp(x, y, radius, CLASS_COLOURS[label], Math.max(1, surface.width / 480));
    if (row >= run.x.length - run.nAdded) surface.ring(x, y, radius + 3, surface.theme.ink, 1.5);
  });
}

function pointFacts(run, model, stage, row) {
  const facts = {
    "Label y": `${run.labels[row]}${run.file ? ` (${run.file.classes[run.labels[row]]})` : ""}`,
    "Margin F": signed(model.margins[stage][row]),
    "Probability p": decimal(model.probabilities[stage][row]),
    "Gradient g": signed(model.grads[stage][row]),
    "Hessian h": decimal(model.hessians[stage][row]),
  };
  const terms = Object.entries(facts).map(([name, text]) => [
    el("dt", {}, name),
    el("dd", {}, text),
  ]);
  return el("dl", {}, terms.flat());
}

function mapFigure(store, index, addPoint) {
  let cursor = null;
  let byKeyboard = false;
  const caption = el("h3");
  const tip = el("div", { class: "tip", role: "status", hidden: true });
  const attributes = { role: "application", tabindex: 0, "aria-label": MAP_HELP };
  const surface = new Surface(store, attributes, paint);
  const node = el("figure", { hidden: index > 0 }, caption, surface.node);
  surface.node.append(tip);

  function paint() {
    const { run, stage, theme } = store;
    const model = run.models[index];
    if (!model) return;
    surface.frame([-run.reach, run.reach], [-run.reach, run.reach]);
    surface.image(model.maps[stage], run.side);
    const trace = (path) => traceBoundary(path, model.maps[stage], run.side, surface.width);
    surface.stroke(trace, theme.ink, HAIRLINE);
    paintAxes(surface);
    paintPoints(surface, run, model.probabilities[stage], store.settings.sized === "on");
    if (cursor && byKeyboard) surface.dot(surface.x(cursor[0]), surface.y(cursor[1]), 3, theme.ink);
    const row = cursor && nearestPoint(run, cursor);
    tip.toggleAttribute("hidden", row === null);
    if (row === null) return;
    surface.ring(surface.x(run.x[row]), surface.y(run.y[row]), 0.7 * surface.em, theme.ink, 2.5);
    fill(tip, pointFacts(run, model, stage, row));
    tip.dataset.corner = `${run.y[row] > 0 ? "bottom" : "top"} ${run.x[row] > 0 ? "left" : "right"}`;
  }

  function moveCursor(to, keyboard = false) {
    [cursor, byKeyboard] = [to, keyboard];
    surface.draw();
  }

  function onKey(event) {
    const { reach } = store.run;
    const from = cursor ?? [0, 0];
    if (event.key in ARROWS) {
      const moved = from.map((at, i) => at + CURSOR_STEP * ARROWS[event.key][i]);
      moveCursor(
        moved.map((at) => clamp(at, -reach, reach)),
        true,
      );
    } else if (event.key === "Enter") addPoint(from);
    else return;
    event.preventDefault();
  }

  const listen = (type, handler) =>
    surface.canvas.addEventListener(type, (event) => surface.dataAt && handler(event));
  listen("pointermove", (event) => moveCursor(surface.dataAt(event)));
  listen("pointerleave", (event) => event.pointerType === "touch" || moveCursor(null));
  listen("blur", () => moveCursor(null));
  listen("keydown", onKey);
  listen("click", (event) => {
    const at = surface.dataAt(event);
    moveCursor(at);
    // A finger cannot hover, so a tap on a point reads it.
    if (event.pointerType !== "touch" || nearestPoint(store.run, at) === null) addPoint(at);
  });

  store.on("run", () => {
    const model = store.run.models[index];
    node.hidden = !model;
    const alone = store.run.models.length === 1 && model?.leaves === "constant";
    setText(caption, alone ? "Probability of orange" : (LEAF_NAMES[model?.leaves] ?? ""));
  });
  store.on("stage", () => node.hidden || surface.draw());
  return node;
}

function pointAdder(store) {
  let label = "1";
  const { max } = store.spec.controls.added;
  const added = () => store.settings.added.split(",").filter(Boolean);
  const picker = radios("Click to add", { 0: "Blue", 1: "Orange" }, (value) => (label = value));
  picker.show(label);
  const clear = button("Remove added", () => store.set({ added: "" }));
  const note = lockNote(store, "added", [picker.node]);
  const node = el("div", { class: "adder", hidden: store.isSavedPage }, picker.node, clear, note);

  // Points are kept in the coordinates of the unrotated data, so that they turn with the rest.
  function add(at) {
    if (!store.canChange("added")) return;
    if (added().length >= max) return store.report([`At most ${max} points can be added.`]);
    const { reach, settings } = store.run;
    const [x, y] = at.map((value) => clamp(value, -reach, reach));
    const angle = (settings.rotation * Math.PI) / 180;
    const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
    const point = [cos * x + sin * y, cos * y - sin * x].map((value) => Number(value.toFixed(3)));
    store.set({ added: [...added(), [...point, label].join("_")].join(",") });
  }

  store.on("settings", () => {
    clear.toggleAttribute("disabled", picker.node.disabled || !store.settings.added);
  });
  return { node, add };
}

// The file's columns, and the reader's notes with a button for each other way to read it.
function describeFile(store) {
  const { file, x, nAdded, nValid } = store.run;
  const spans = ["x₁", "x₂"].map(
    (axis, i) => `${axis} is ${file.names[i]}, from ${file.ranges[i].join(" to ")}.`,
  );
  const rows = `${x.length - nAdded} rows train and ${nValid} validate.`;
  const summary = [...spans, "Both are scaled to ±1.", `Class: ${file.names[2]}.`, rows].join(" ");
  const canAnswer = store.canChange("dataset");
  const notes = file.notes.map(([text, choices]) => {
    const actions = canAnswer ? buttons(store.answers(store.file, { choices })) : [];
    return el("div", { class: "actions" }, el("p", {}, text), actions);
  });
  return [el("p", {}, summary), ...notes];
}

function describeHidden({ x, y, reach }) {
  const hidden = x.filter((_, row) => Math.max(Math.abs(x[row]), Math.abs(y[row])) > reach + 0.01);
  const text = `Added points beyond the map's edge, which still train: ${hidden.length}.`;
  return hidden.length > 0 && el("p", {}, text);
}

export function mapsView(store) {
  const adder = pointAdder(store);
  const ends = [el("span"), el("span")];
  const note = el("div", { class: "note about-data" });
  store.on("run", () => {
    const { run } = store;
    ends.forEach((end, label) => setText(end, `${className(run, label)}, p = ${label}`));
    fill(note, run.file && describeFile(store), describeHidden(run));
  });
  return el(
    "section",
    { class: "card maps", "aria-label": "Probability map" },
    el(
      "div",
      { class: "figures" },
      [0, 1].map((index) => mapFigure(store, index, adder.add)),
    ),
    el("div", { class: "scale" }, ends[0], el("span", { class: "ramp" }), ends[1]),
    note,
    el("div", { class: "map-tools" }, adder.node, control(store, "sized")),
  );
}
