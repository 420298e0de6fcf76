// The bar that stays in view: Play, the stage slider, and the messages that hang below them.

import { lockNote } from "./controls.js";
import { button, buttons, clamp, el, fill, setText } from "./dom.js";

const PLAY_MS = 8000; // For the whole run, within the two limits below.
const FASTEST_STEP_MS = 50;
const SLOWEST_STEP_MS = 300;
const SLOW_MS = 1500; // Longer than any fit, once its kernels are compiled.
const SILENT_MS = 60_000; // Longer than compiling.

const COMPILING =
  "Starting the engine. On first use it compiles its kernels, which can take half a minute.";
const SLOW = "Still working. The first use of a feature compiles its kernels.";
const SILENT = "Python has not answered for a minute. Check that it is still running.";
const DISCONNECTED = "The page cannot reach its server. It will catch up when the server is back.";

function statusView(store, root) {
  const waiting = el("p", { class: "waiting", role: "status" });
  const problems = el("div", { role: "alert" });
  const actions = el("div", { class: "actions" });
  const dismiss = button("Dismiss", () => store.report());
  const trouble = el("div", { class: "trouble" }, problems, actions);
  let timers = [];
  let listed;

  function sayWaiting(text) {
    setText(waiting, text);
    // The pictures then belong to earlier settings.
    root.classList.toggle("stale", Boolean(text) || store.state === "failed");
  }

  function update() {
    root.dataset.state = store.isDisconnected ? "disconnected" : store.state;
    timers.forEach(clearTimeout);
    if (store.isDisconnected) sayWaiting(`${DISCONNECTED} ${store.connection.advice}`);
    else if (["opening", "busy"].includes(store.state)) {
      sayWaiting(store.run ? "" : COMPILING);
      timers = [setTimeout(sayWaiting, SILENT_MS, SILENT)];
      if (store.run) timers.push(setTimeout(sayWaiting, SLOW_MS, SLOW));
    } else sayWaiting("");
    // After a failure, this message is all that explains the dimmed pictures.
    dismiss.hidden = store.state === "failed";
    if (listed === store.problems) return;
    listed = store.problems;
    trouble.classList.toggle("shown", listed.length > 0);
    fill(
      problems,
      listed.map((problem) => el("p", {}, problem)),
    );
    fill(actions, buttons(store.actions), listed.length > 0 && dismiss);
  }
  store.on("status", update);
  update();
  return el("div", { class: "status" }, waiting, trouble);
}

export function transportView(store, root) {
  let timer;

  function togglePlay() {
    if (!store.isPlaying && store.stage === store.run.stages) store.scrub(0);
    store.setPlaying(!store.isPlaying);
  }

  function advance() {
    store.apply({ stage: String(Math.min(store.stage + 1, store.run.stages)) });
    if (store.stage === store.run.stages) store.setPlaying(false);
  }

  const step = (caption, label, by) =>
    button(caption, () => store.scrub(store.stage + by), {
      "aria-label": `${caption}: ${label}`,
      title: label,
    });
  const play = button("Play", togglePlay, { class: "play" });
  const slider = el("input", {
    type: "range",
    min: 0,
    value: 0,
    "aria-label": "Stage",
    oninput: () => store.scrub(slider.valueAsNumber),
  });
  const count = el("span", { class: "count" }, "Stage");
  const inputs = [play, step("−1", "Step back", -1), step("+1", "Step forward", 1), slider];
  const note = lockNote(store, "stage", inputs, () => store.run);

  store.on("play", () => {
    clearInterval(timer);
    play.classList.toggle("playing", store.isPlaying);
    setText(play, store.isPlaying ? "Pause" : "Play");
    const interval = clamp(PLAY_MS / store.run.stages, FASTEST_STEP_MS, SLOWEST_STEP_MS);
    if (store.isPlaying) timer = setInterval(advance, interval);
  });
  store.on("run", () => (slider.max = store.run.stages));
  store.on("stage", () => {
    slider.value = store.stage;
    setText(count, `Stage ${store.stage} of ${store.run.stages}`);
  });
  store.signal.addEventListener("abort", () => clearInterval(timer));
  return el("div", { class: "card transport" }, inputs, note, count, statusView(store, root));
}
