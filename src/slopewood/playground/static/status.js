// What the page says while it waits, and when something cannot be used.

import { button, el, fill, setText } from "./dom.js";

const PATIENCE_MS = 1500; // Longer than any fit, once its kernels are compiled.
const COMPILING =
  "Starting the engine. On first use it compiles its kernels, which can take half a minute; " +
  "after that it starts from a cache.";
const STILL_WORKING = "Still working. The first use of a feature compiles its kernels.";

export function statusView(session, root) {
  const waiting = el("p", { class: "waiting", role: "status" });
  const problems = el("div", { role: "alert" });
  const dismiss = button("Dismiss", () => session.report());
  const trouble = el("div", { class: "trouble" }, problems, dismiss);
  let timer;
  let listed;

  function update() {
    root.dataset.state = session.state;
    clearTimeout(timer);
    const working = ["opening", "busy"].includes(session.state);
    setText(waiting, working && !session.run ? COMPILING : "");
    if (working && session.run) {
      timer = setTimeout(() => setText(waiting, STILL_WORKING), PATIENCE_MS);
    }
    if (listed !== session.problems) {
      listed = session.problems;
      trouble.classList.toggle("shown", listed.length > 0);
      fill(
        problems,
        listed.map((problem) => el("p", {}, problem)),
      );
    }
  }
  session.on("status", update);
  update();
  return el("div", { class: "status" }, waiting, trouble);
}
