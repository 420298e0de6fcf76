// The stage slider with its play and step buttons. None of them calls Python.

import { button, el, setText } from "./dom.js";

const PLAY_MS = 8000; // For the whole run, within the two limits below.
const FASTEST_STEP_MS = 50;
const SLOWEST_STEP_MS = 300;

export function transportView(session) {
  let timer = null;

  function pause() {
    clearInterval(timer);
    timer = null;
    play.classList.remove("playing");
    setText(play, "Play");
  }

  function start() {
    const { stages } = session.run;
    if (session.stage === stages) session.scrub(0);
    const interval = Math.min(SLOWEST_STEP_MS, Math.max(FASTEST_STEP_MS, PLAY_MS / stages));
    timer = setInterval(() => {
      session.scrub(session.stage + 1);
      if (session.stage === session.run.stages) pause();
    }, interval);
    play.classList.add("playing");
    setText(play, "Pause");
  }

  function goTo(stage) {
    pause();
    session.scrub(stage);
  }

  const step = (caption, label, by) =>
    button(caption, () => goTo(session.stage + by), { "aria-label": label, title: label });
  const play = button("Play", () => (timer ? pause() : start()), { class: "play" });
  const back = step("−1", "Step back", -1);
  const forward = step("+1", "Step forward", 1);
  const slider = el("input", {
    type: "range",
    min: 0,
    value: 0,
    "aria-label": "Stage",
    oninput: () => goTo(slider.valueAsNumber),
  });
  const count = el("span", { class: "count" }, "Stage");
  const inputs = [play, back, forward, slider];
  inputs.forEach((input) => (input.disabled = true));

  session.on("run", () => {
    slider.max = session.run.stages;
    inputs.forEach((input) => (input.disabled = !session.canChange("stage")));
  });
  session.on("stage", () => {
    slider.value = session.stage;
    setText(count, `Stage ${session.stage} of ${session.run.stages}`);
  });
  session.signal.addEventListener("abort", pause);
  return el("div", { class: "card transport" }, inputs, count);
}
