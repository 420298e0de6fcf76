// Form controls, built from the declarations in settings.py.

import { el, radios, setText, uniqueName } from "./dom.js";

function sliderControl({ label, values, unit }, change) {
  const shown = el("span", { class: "value", "aria-hidden": "true" });
  const input = el("input", {
    type: "range",
    min: 0,
    max: values.length - 1,
    "aria-label": label,
    oninput: () => change(values[input.value]),
  });
  function show(text) {
    input.value = values.indexOf(text);
    input.setAttribute("aria-valuetext", text + unit);
    setText(shown, text.replace("-", "−") + unit);
  }
  return { node: el("label", { class: "slider" }, el("span", {}, label), shown, input), show };
}

function numberControl({ label, low, high, allowed }, change, store) {
  const input = el("input", { type: "number", min: low, max: high, required: true });
  let inUse;
  input.addEventListener("change", () => {
    if (input.validity.valid) {
      if (store.state !== "failed") store.report();
      change(String(input.valueAsNumber));
    } else store.report([`${label} must be ${allowed}. It is still ${inUse}.`]);
    input.value = inUse;
  });
  const node = el("label", { class: "number" }, el("span", {}, label), input);
  return { node, show: (text) => (input.value = inUse = text) };
}

function switchControl({ label }, change) {
  const input = el("input", {
    type: "checkbox",
    role: "switch",
    onchange: () => change(input.checked ? "on" : "off"),
  });
  const node = el("label", { class: "switch" }, el("span", {}, label), input);
  return { node, show: (text) => (input.checked = text === "on") };
}

const BUILDERS = {
  slider: sliderControl,
  number: numberControl,
  switch: switchControl,
  choice: ({ label, options }, change) => radios(label, options, change),
};

// Disable a setting's inputs while it cannot be changed. The returned note says why.
export function lockNote(store, name, inputs, isReady = () => true) {
  const note = el("p", { class: "note reason", id: uniqueName() });
  function update() {
    setText(note, store.whyFixed(name));
    const disabled = !store.canChange(name) || !isReady();
    inputs.forEach((input) => input.toggleAttribute("disabled", disabled));
  }
  inputs.forEach((input) => input.setAttribute("aria-describedby", note.id));
  store.on("settings", update);
  store.on("run", update);
  return note;
}

export function control(store, name, change = (text) => store.set({ [name]: text })) {
  const form = store.spec.controls[name];
  const { node, show } = BUILDERS[form.kind](form, change, store);
  let shown;
  store.on("settings", () => {
    if (shown !== store.settings[name]) show((shown = store.settings[name]));
  });
  const note = lockNote(store, name, node.querySelectorAll("input"));
  return el("div", { "data-setting": name, title: form.hint }, node, note);
}
