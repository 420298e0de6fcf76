// Taking a run away: as a link, as a Python script, or as one HTML file.

import { button, el, setText } from "./dom.js";

export function shareView(session) {
  const said = el("p", { class: "note", role: "status" });
  const byHand = el("textarea", { readonly: true, hidden: true, "aria-label": "Text to copy" });

  async function copy(text, confirmation) {
    try {
      await navigator.clipboard.writeText(text);
      byHand.hidden = true;
      setText(said, confirmation);
    } catch {
      Object.assign(byHand, { hidden: false, value: text }).select();
      setText(said, "The browser kept the clipboard closed. Copy it from here.");
    }
  }

  function copyPython() {
    const script = `STAGE = ${session.stage}  # How many trees count.\n\n${session.run.script}`;
    copy(script, "Copied. The script prints the numbers on this page.");
  }

  function copyLink() {
    session.saveLink();
    const url = new URL(location.href);
    url.searchParams.delete("access_token");
    copy(url.href, "Copied. The link opens these settings.");
  }

  async function saveHtml() {
    try {
      const { bytes } = await session.ask("export", session.request);
      const href = URL.createObjectURL(new Blob([bytes], { type: "text/html" }));
      el("a", { href, download: "boosting.html" }).click();
      URL.revokeObjectURL(href);
      setText(said, "Saved. The file scrubs without Python or a network.");
    } catch (error) {
      session.report(error.message);
    }
  }

  const buttons = [
    button("Copy as Python", copyPython),
    session.spec.useUrl && button("Copy link", copyLink),
    !session.offline && button("Save as HTML", saveHtml),
  ].filter(Boolean);
  const enable = () => buttons.forEach((each) => (each.disabled = session.state !== "ready"));
  session.on("status", enable);
  session.on("settings", () => {
    setText(said, session.offline ? "This is a saved run: it scrubs, but cannot refit." : "");
    byHand.hidden = true;
  });
  enable();
  return el("div", { class: "share" }, el("div", {}, buttons), said, byHand);
}
