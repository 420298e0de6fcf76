// Choosing the points: pictures of the built-in rules, and the student's file.

import { control } from "./controls.js";
import { buttons, el, fill } from "./dom.js";
import { FILE_DATASET } from "./store.js";
import { CLASS_COLOURS } from "./theme.js";

const COLUMN_ROLES = ["x₁", "x₂", "Class"];
const FILE_TYPES = ".csv,.tsv,.txt,.xlsx,.xlsm,.parquet";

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

export function datasetView(store) {
  const choice = control(store, "dataset", (dataset) => store.useDataset(dataset));
  const option = (value) => choice.querySelector(`[data-value="${value}"]`);
  for (const [name, digits] of Object.entries(store.spec.thumbnails)) {
    option(name).lastChild.prepend(thumbnail(digits));
  }
  store.on("settings", () => (option(FILE_DATASET).hidden = !store.file && !store.usesFile));
  return el("div", { class: "datasets" }, choice, !store.isSavedPage && uploadView(store));
}

function readAsBase64(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

function uploadView(store) {
  const pickers = el("fieldset", { class: "columns", "aria-label": "Columns of your file" });
  const input = el("input", { type: "file", accept: FILE_TYPES, onchange: load });
  let shownNames;

  function picker(role, chosen) {
    function onchange() {
      const columns = [...pickers.querySelectorAll("select")].map((each) => each.selectedIndex);
      store.useFile({ ...store.file, columns, isChosen: true });
    }
    const options = store.file.names.map((name, i) =>
      el("option", { selected: i === chosen }, name),
    );
    const select = el("select", { "aria-label": `${role} column`, onchange }, options);
    return el("label", {}, el("span", {}, role), select);
  }

  async function load() {
    const [file] = input.files;
    if (!file) return;
    try {
      // One byte over the limit is enough for Python to refuse the file.
      const content = await readAsBase64(file.slice(0, store.spec.maxBytes + 1));
      store.loadFile({ name: file.name, content, answers: [] });
    } catch (error) {
      store.report([`${file.name} cannot be opened.`, error.message]);
    }
    input.value = ""; // Lets the same file be loaded again after a repair.
  }

  store.on("settings", () => {
    const { file } = store;
    input.disabled = pickers.disabled = !store.canChange("dataset");
    pickers.hidden = !store.usesFile;
    if (!file || file.names === shownNames) return;
    shownNames = file.names;
    const forget = ["Undo these choices", () => store.loadFile({ ...store.file, answers: [] })];
    const answers = file.answers.map(([label]) =>
      el("p", { class: "note" }, `You chose: ${label}`),
    );
    const selects = COLUMN_ROLES.map((role, i) => picker(role, file.columns[i]));
    fill(pickers, selects, answers, answers.length > 0 && buttons([forget]));
  });
  const title = "A header row, two columns of numbers and a column with two classes.";
  const upload = el("label", { class: "upload", title }, "Load CSV or Excel…", input);
  return el("div", {}, upload, pickers);
}
