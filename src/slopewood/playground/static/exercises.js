// The exercises. Python says which stages meet each goal, and this ticks them off.

import { button, el, fill, radios, setText } from "./dom.js";

const REST_MS = 450; // Longer than a step of Play, so that passing a stage does not answer a goal.

export function exerciseView(session) {
  const { exercises, controls } = session.spec;
  const done = exercises.map((exercise) => exercise.goals.map(() => false));
  let current = 0;
  let timer;

  const captions = Object.fromEntries(exercises.map((_, i) => [i, String(i + 1)]));
  const tabs = radios("Exercise", captions, (value) => {
    current = Number(value);
    show();
    checkAtRest();
  });
  tabs.show("0");
  const title = el("h4");
  const question = el("p");
  const goals = el("ul", { class: "goals", "aria-live": "polite" });
  const moral = el("p", { class: "moral", role: "status" });
  const strayed = el("span", { class: "note" });
  const setUp = button("Set it up", () => {
    const allowed = Object.entries(exercises[current].setup).filter(([name]) =>
      session.canChange(name),
    );
    session.set(Object.fromEntries(allowed));
  });

  function goalItem(text, i) {
    const met = done[current][i];
    const mark = el("span", { role: "img", "aria-label": met ? "Done" : "To do" }, met && "✓");
    return el("li", { class: met && "met" }, mark, text);
  }

  function show() {
    const exercise = exercises[current];
    const solved = done[current].every(Boolean);
    setText(title, exercise.title);
    setText(question, exercise.question);
    fill(goals, exercise.goals.map(goalItem));
    setText(moral, solved ? exercise.moral : "");
    tabs.node.querySelectorAll("label")[current].classList.toggle("solved", solved);
  }

  // Goals are met in order, and stay met.
  function check() {
    if (session.state !== "ready") return;
    const grade = session.run.grades[current];
    const names = grade.strayed.map((name) => controls[name].label ?? "added points");
    const differing = names.join(", ").toLowerCase();
    setText(strayed, differing && `Not as the exercise needs: ${differing}.`);
    const next = done[current].indexOf(false);
    if (!grade.met[next]?.includes(session.stage)) return;
    done[current][next] = true;
    show();
  }

  function checkAtRest() {
    clearTimeout(timer);
    timer = setTimeout(check, REST_MS);
  }

  session.on("stage", checkAtRest);
  show();
  const attributes = { class: "card exercises", "aria-label": "Exercises" };
  const footer = el("footer", {}, setUp, strayed);
  return el("section", attributes, tabs.node, title, question, goals, moral, footer);
}
