// The exercises. Python grades every stage, and this ticks a goal off or says why it is not met.

import { button, decimal, el, fill, radios, setText } from "./dom.js";
import { recall, remember } from "./memory.js";

const REST_MS = 450; // A stage that the student only passes is not an answer.

// What to do about a setting that a goal needs at another value.
function instruction(store, name, text) {
  const { label, options, unit = "" } = store.spec.controls[name];
  const value = options?.[text] ?? text + unit;
  const step = name === "added" ? "remove the added points" : `set ${label} to ${value}`;
  return store.locks.includes(name) ? `${step} (locked for this lesson)` : step;
}

function refusal(store, { wrong, refusals }) {
  const steps = Object.entries(wrong).map(([name, text]) => instruction(store, name, text));
  return steps.length ? `For this goal, ${steps.join(", ")}.` : refusals[store.stage];
}

export function exerciseView(store) {
  const { exercises } = store.spec;
  // By title: the run's figures at each goal that was met, and the explanation once all are.
  const recallProgress = () => recall("localStorage", "progress") ?? {};
  let progress = recallProgress();
  let current = Math.min(recall("sessionStorage", "exercise") ?? 0, exercises.length - 1);
  let timer;

  const progressAt = (i) => progress[exercises[i].title] ?? { answers: [], explanation: "" };
  const captions = Object.fromEntries(exercises.map((_, i) => [i, String(i + 1)]));
  const tabs = radios("Exercise", captions, (value) => {
    current = Number(value);
    remember("sessionStorage", "exercise", current);
    show();
    checkAtRest();
  });
  tabs.show(String(current));
  const title = el("h4");
  const question = el("p");
  const goals = el("ul", { class: "goals", "aria-live": "polite" });
  const explanation = el("p", { class: "moral", role: "status" });
  const verdict = el("p", { class: "verdict", role: "status" });
  const setUp = button("Set it up", applySetup);
  const startAgain = button("Clear ticks", () => {
    save(undefined);
    applySetup(); // Or the answer that is still on screen would be ticked again.
  });

  function applySetup() {
    const setup = Object.entries(exercises[current].setup);
    store.set(Object.fromEntries(setup.filter(([name]) => !store.locks.includes(name))));
    checkAtRest();
  }

  function save(entry) {
    // Another tab may have solved another exercise meanwhile.
    progress = { ...progress, ...recallProgress(), [exercises[current].title]: entry };
    remember("localStorage", "progress", progress);
    show();
  }

  function goalItem(text, answer) {
    const mark = el(
      "span",
      { role: "img", "aria-label": answer ? "Done" : "To do" },
      answer && "✓",
    );
    const body = el("div", {}, text, answer && el("p", { class: "note" }, answer));
    return el("li", { class: answer && "met" }, mark, body);
  }

  function show() {
    const { answers } = progressAt(current);
    setText(title, exercises[current].title);
    setText(question, exercises[current].question);
    fill(
      goals,
      exercises[current].goals.map((text, i) => goalItem(text, answers[i])),
    );
    setText(explanation, progressAt(current).explanation);
    setText(verdict, "");
    startAgain.hidden = !answers.length;
    tabs.node.querySelectorAll("label").forEach((tab, i) => {
      tab.classList.toggle("solved", Boolean(progressAt(i).explanation));
    });
  }

  // Goals are met in order, and stay met.
  function check() {
    const { run, stage } = store;
    const { answers } = progressAt(current);
    const grade = run.grades[current];
    const goal = grade.goals[answers.length];
    verdict.dataset.stage = stage;
    if (!goal) return;
    const reason = refusal(store, goal);
    if (reason) return setText(verdict, `Not yet. ${reason}`);
    const { training, validation } = run.models[0].losses;
    const losses = `training ${decimal(training[stage], 4)}, validation ${decimal(validation[stage], 4)}`;
    const isLast = goal === grade.goals.at(-1);
    save({
      answers: [...answers, `Stage ${stage}: ${losses}`],
      explanation: isLast ? grade.explanation : "",
    });
  }

  function checkAtRest() {
    clearTimeout(timer);
    setUp.disabled = startAgain.disabled = store.state === "opening";
    // The last verdict fades rather than going, so that scrubbing does not move the page.
    delete verdict.dataset.stage;
    if (store.state === "ready" && !store.isPlaying) timer = setTimeout(check, REST_MS);
  }

  for (const event of ["settings", "status", "play"]) store.on(event, checkAtRest);
  store.signal.addEventListener("abort", () => clearTimeout(timer));
  show();
  const attributes = { class: "card exercises", "aria-label": "Exercises" };
  const footer = el("div", { class: "actions" }, setUp, startAgain);
  return el("section", attributes, tabs.node, title, question, goals, footer, verdict, explanation);
}
