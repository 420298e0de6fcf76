// Training and validation log loss: the curves, the stage marker and the two numbers.

import { card, decimal, el, fill, setText } from "./dom.js";
import { Surface, ticks } from "./surface.js";

const LINEAR_DASHES = [6, 4];

function paintLevel(surface, run, loss) {
  const ends = [0, run.stages].map((stage) => [stage, loss]);
  surface.line(ends, surface.theme.muted, 1, [2, 4]);
}

function describeTrueRule({ trueRule, nAdded }) {
  if (!trueRule) return "";
  const [training, validation] = [trueRule.training, trueRule.validation].map((x) => decimal(x));
  const points = nAdded ? ", without the added points" : "";
  return `The true rule scores ${training} in training (dotted${points}) and ${validation} in validation.`;
}

function paintLosses(surface, store) {
  const { run, stage, theme } = store;
  const curves = run.models.flatMap((model, index) =>
    Object.entries(model.losses).map(([name, values]) => ({
      values,
      colour: name === "training" ? theme.ink : theme.accent,
      dashes: index ? LINEAR_DASHES : [],
    })),
  );
  const top = 1.12 * Math.max(Math.LN2, ...curves.flatMap((curve) => curve.values));
  surface.frame([0, run.stages], [0, top], [0.4, 1, 1.5, top < 1000 ? 2.1 : 3.2]);
  surface.axes(ticks(0, run.stages, 5), ticks(0, top, 5));
  // The curves start at the top left and mostly fall, which leaves two corners free for labels.
  const { em } = surface;
  paintLevel(surface, run, Math.LN2);
  const right = surface.x(run.stages) - 0.5 * em;
  surface.text("log 2", right, surface.y(Math.LN2) - 0.6 * em, { align: "right" });
  if (run.trueRule) {
    paintLevel(surface, run, run.trueRule.training);
    const below = surface.y(run.trueRule.training) + 0.7 * em;
    surface.text("true rule", surface.x(0) + 0.3 * em, below, { align: "left" });
  }
  surface.line(
    [
      [stage, 0],
      [stage, top],
    ],
    theme.muted,
    1.5,
  );
  for (const { values, colour, dashes } of curves) {
    const points = values.map((loss, i) => [i, loss]);
    surface.context.globalAlpha = 0.35;
    surface.line(points.slice(stage), colour, 2, dashes);
    surface.context.globalAlpha = 1;
    surface.line(points.slice(0, stage + 1), colour, 2.5, dashes);
    surface.dot(surface.x(stage), surface.y(values[stage]), 4.5, colour);
  }
}

export function lossView(store) {
  const label = "Training and validation log loss against the number of trees";
  const surface = new Surface(store, { "aria-label": label }, () => paintLosses(surface, store));
  const numbers = el("div", { class: "numbers" });
  const trueRule = el("p", { class: "note true-rule" });
  let readouts = [];

  function scrubTo(event) {
    if (event.buttons && surface.dataAt) store.scrub(surface.dataAt(event)[0]);
  }
  surface.canvas.addEventListener("pointerdown", scrubTo);
  surface.canvas.addEventListener("pointermove", scrubTo);

  store.on("run", () => {
    const { models } = store.run;
    setText(trueRule, describeTrueRule(store.run));
    readouts = models.flatMap(({ leaves, losses }, index) =>
      Object.entries(losses).map(([name, values]) => {
        const number = el("strong", { "data-loss": `${leaves} ${name}` });
        const key = el("span", { class: index ? "key dashed" : "key" });
        const caption = el("span", {}, key, models.length > 1 ? `${name}, ${leaves}` : name);
        return { values, number, node: el("div", { class: name }, caption, number) };
      }),
    );
    fill(
      numbers,
      readouts.map((readout) => readout.node),
    );
  });
  store.on("stage", () => {
    for (const { values, number } of readouts) setText(number, decimal(values[store.stage], 4));
    surface.draw();
  });
  return card("losses", "Log loss, tree by tree", numbers, surface.node, trueRule);
}
