// Choosing the points: pictures of the built-in rules, and the student's own CSV file.

import { control } from "./controls.js";
import { el, fill } from "./dom.js";
import { CLASS_COLOURS } from "./theme.js";

export const OWN_DATASET = "csv";
const COLUMN_ROLES = ["x₁", "x₂", "Class"];

function thumbnail(digits) {
  const side = Math.sqrt(digits.length);
  const canvas = el("canvas", { width: side, height: side, "aria-hidden": "true" });
  const context = canvas.getContext("2d");
  [...digits].forEach((digit, i) => {
    context.fillStyle = CLASS_COLOURS[digit];
    context.fillRect(i % side, Math.floor(i / side), 1, 1);
  });
  return canvas;
}

export function datasetView(session) {
  const choice = control(session, "dataset");
  const option = (value) => choice.querySelector(`[data-value="${value}"]`);
  for (const [name, digits] of Object.entries(session.spec.thumbnails)) {
    option(name).lastChild.prepend(thumbnail(digits));
  }
  // Points added to one pattern would be wrong labels on the next.
  choice.addEventListener(
    "change",
    ({ target }) => session.set({ dataset: target.value, ...withoutAdded(session) }),
    { capture: true },
  );
  session.on("settings", () => {
    option(OWN_DATASET).hidden = !session.columns && session.settings.dataset !== OWN_DATASET;
  });
  return el("div", { class: "datasets" }, choice, !session.offline && uploadView(session));
}

function withoutAdded(session) {
  return session.canChange("added") ? { added: "" } : {};
}

function uploadView(session) {
  const pickers = el("div", { class: "columns" });
  const input = el("input", { type: "file", accept: ".csv,.tsv,.txt", onchange: load });

  function useColumns(columns) {
    session.columns = columns;
    session.report();
    if (session.settings.dataset === OWN_DATASET) session.refit();
    session.set({ dataset: OWN_DATASET, ...withoutAdded(session) });
  }

  function picker(role, names, chosen) {
    const options = names.map((name, i) => el("option", { selected: i === chosen }, name));
    const onchange = () =>
      useColumns([...pickers.querySelectorAll("select")].map((each) => each.selectedIndex));
    const select = el("select", { "aria-label": `${role} column`, onchange }, options);
    return el("label", {}, el("span", {}, role), select);
  }

  async function load() {
    const [file] = input.files;
    if (!file) return;
    try {
      // One byte over the limit is enough for Python to refuse the file.
      const content = await file.slice(0, session.spec.mostBytes + 1).arrayBuffer();
      const { names, columns } = await session.ask("table", {}, [content]);
      fill(
        pickers,
        COLUMN_ROLES.map((role, i) => picker(role, names, columns[i])),
      );
      useColumns(columns);
    } catch (error) {
      session.report(`${file.name} cannot be used.`, error.message);
    }
    input.value = ""; // Lets the same file be loaded again after a repair.
  }

  session.on("settings", () => {
    input.disabled = !session.canChange("dataset");
    pickers.hidden = session.settings.dataset !== OWN_DATASET;
  });
  const title = "A header line, two columns of numbers and a column with two classes.";
  return el(
    "div",
    {},
    el("label", { class: "upload", title }, "Load your own CSV…", input),
    pickers,
  );
}
