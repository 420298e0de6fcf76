// Building elements. Strings always become text nodes, so a student's text is never markup.

export function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value === true) node.setAttribute(name, "");
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  fill(node, ...children);
  return node;
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat().filter((child) => child || child === 0));
}

export function button(label, onclick, attributes = {}) {
  return el("button", { type: "button", onclick, ...attributes }, label);
}

// One button for each pair of a label and a function.
export function buttons(actions) {
  return actions.map(([label, onclick]) => button(label, onclick));
}

export function card(name, title, ...children) {
  const attributes = { class: `card ${name}`, "aria-label": title };
  return el("section", attributes, el("h3", {}, title), ...children);
}

// Rewriting equal text would still cost a layout, and make screen readers repeat it.
export function setText(node, text) {
  if (node.textContent === text) return;
  if (text && node.firstChild) node.firstChild.data = text;
  else node.textContent = text;
}

// Like `fill`, but elements that differ only in their text are kept, which is far quicker to lay out.
export function refill(node, children) {
  const isAlike = (old, fresh) =>
    old.nodeName === fresh.nodeName &&
    old.className === fresh.className &&
    old.childNodes.length === fresh.childNodes.length &&
    [...old.childNodes].every((child, i) => isAlike(child, fresh.childNodes[i]));
  function copyText(old, fresh) {
    if (old.data !== fresh.data) old.data = fresh.data;
    old.childNodes.forEach((child, i) => copyText(child, fresh.childNodes[i]));
  }
  const fresh = node.cloneNode();
  fill(fresh, children);
  if (isAlike(node, fresh)) copyText(node, fresh);
  else fill(node, [...fresh.childNodes]);
}

export function decimal(value, digits = 3) {
  const text = Math.abs(value) < 1e6 ? value.toFixed(digits) : value.toExponential(1);
  return (Number(text) === 0 ? text.replace("-", "") : text).replace("-", "−");
}

export function signed(value, digits = 3) {
  const text = decimal(value, digits);
  return text.startsWith("−") ? text : `+${text}`;
}

export function clamp(value, low, high) {
  return Math.min(high, Math.max(low, value));
}

// Radio buttons are grouped by name across the whole document, so two widgets need two names.
export function uniqueName() {
  return crypto.getRandomValues(new Uint32Array(2)).join("-");
}

export function radios(label, captions, onpick) {
  const name = uniqueName();
  const inputs = Object.keys(captions).map((value) =>
    el("input", { type: "radio", name, value, onchange: () => onpick(value) }),
  );
  const options = inputs.map((input) =>
    el("label", { "data-value": input.value }, input, el("span", {}, captions[input.value])),
  );
  const node = el(
    "fieldset",
    { class: "choice" },
    el("legend", {}, label),
    el("div", { class: "options" }, options),
  );
  const show = (value) => inputs.forEach((input) => (input.checked = input.value === value));
  return { node, show };
}
