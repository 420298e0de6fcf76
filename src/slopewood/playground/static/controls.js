// Form controls, built from the declarations in settings.py.

import { el, radios, setText } from "./dom.js";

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

function numberControl({ label, low, high, allowed }, change, session) {
  const input = el("input", { type: "number", min: low, max: high, required: true });
  input.addEventListener("change", () => {
    session.report(...(input.validity.valid ? [] : [`${label} must be ${allowed}.`]));
    if (input.validity.valid) change(String(input.valueAsNumber));
  });
  const node = el("label", { class: "number" }, el("span", {}, label), input);
  return { node, show: (text) => (input.value = text) };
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

// `applies` lets a view switch off a control that means nothing at the moment.
export function control(session, name, applies = () => true) {
  const form = session.spec.controls[name];
  const { node, show } = BUILDERS[form.kind](
    form,
    (text) => session.set({ [name]: text }),
    session,
  );
  const inputs = node.querySelectorAll("input");
  node.dataset.setting = name;
  node.title = form.hint;
  let shown;
  session.on("settings", () => {
    if (shown !== session.settings[name]) show((shown = session.settings[name]));
    const disabled = !session.canChange(name) || !applies();
    inputs.forEach((input) => (input.disabled = disabled));
  });
  return node;
}
