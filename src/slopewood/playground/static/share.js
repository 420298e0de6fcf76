// Taking a run away: as a link with locks, as a Python script, or as one HTML file.

import { button, el, setText } from "./dom.js";
import { recall, remember } from "./memory.js";

const COPIED_LINK = "Copied. The link opens these settings.";
const COPIED_LINK_WITHOUT_FILE =
  "Copied, but without your file. Whoever opens the link must load the file and choose its " +
  "columns. Save as HTML includes the points.";

// Locks that were set in this tab can be taken off again. Those that came with a link stay.
function locksView(store) {
  const key = `${store.spec.view}.locks`;
  const setHere = new Set(recall("sessionStorage", key));
  const controls = Object.entries(store.spec.controls).filter(([, form]) => form.label);
  const boxes = controls.map(([name, { label }]) => {
    function onchange() {
      setHere.add(name);
      remember("sessionStorage", key, [...setHere]);
      const others = store.locks.filter((other) => other !== name);
      store.set({ lock: (box.checked ? [...others, name] : others).join(",") });
    }
    const box = el("input", { type: "checkbox", "aria-label": `Lock ${label}`, onchange });
    store.on("settings", () => {
      box.checked = store.locks.includes(name);
      box.disabled = store.state === "opening" || (box.checked && !setHere.has(name));
    });
    return el("label", {}, box, label);
  });
  const help = "Tick what your class should not change, and copy the link. A link's locks stay on.";
  const summary = el("summary", {}, "Lock controls for a class");
  return el("details", { class: "locks" }, summary, el("p", { class: "note" }, help), boxes);
}

export function shareView(store) {
  const said = el("p", { class: "note", role: "status" });
  const byHand = el("textarea", { readonly: true, hidden: true, "aria-label": "Text to copy" });

  async function copy(text, confirmation) {
    try {
      await navigator.clipboard.writeText(text);
      byHand.hidden = true;
      setText(said, confirmation);
    } catch {
      Object.assign(byHand, { hidden: false, value: text }).select();
      setText(
        said,
        confirmation.replace("Copied", "The browser refused to copy. The text is below"),
      );
    }
  }

  function copyPython() {
    const script = `STAGE = ${store.stage}  # How many trees count.\n\n${store.run.script}`;
    copy(script, "Copied. The script prints the numbers on this page.");
  }

  function copyLink() {
    store.saveLink();
    copy(location.href, store.usesFile ? COPIED_LINK_WITHOUT_FILE : COPIED_LINK);
  }

  async function saveHtml() {
    try {
      const { html } = await store.ask("export");
      const href = URL.createObjectURL(new Blob([html], { type: "text/html" }));
      el("a", { href, download: "boosting.html" }).click();
      URL.revokeObjectURL(href);
      setText(said, "Saved. The file scrubs without Python or a network.");
    } catch (error) {
      store.report([error.message]);
    }
  }

  const actions = [
    button("Copy as Python", copyPython),
    store.spec.useUrl && button("Copy link", copyLink),
    !store.isSavedPage && button("Save as HTML", saveHtml),
  ].filter(Boolean);
  function enable() {
    const isReady = store.state === "ready";
    const title = isReady ? "" : "Available once the pictures match the settings.";
    actions.forEach((action) => Object.assign(action, { disabled: !isReady, title }));
  }
  store.on("status", enable);
  store.on("settings", () => {
    setText(said, store.isSavedPage ? "This is a saved run: it scrubs, but cannot refit." : "");
    byHand.hidden = true;
  });
  enable();
  const locks = store.spec.useUrl && locksView(store);
  return el(
    "div",
    { class: "share" },
    el("div", { class: "actions" }, actions),
    said,
    byHand,
    locks,
  );
}
