// Training and validation log loss: the curves, the stage marker and the two numbers.

import { card, decimal, el, fill, setText } from "./dom.js";
import { Surface, ticks } from "./surface.js";

const LINEAR_DASHES = [6, 4];

function paintLosses(surface, session) {
  const { run, stage, theme } = session;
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
  surface.line(
    [
      [0, Math.LN2],
      [run.stages, Math.LN2],
    ],
    theme.muted,
    1,
    [2, 4],
  );
  const above = surface.y(Math.LN2) - 0.6 * surface.em;
  surface.text("log 2", surface.x(run.stages) - 0.5 * surface.em, above, { align: "right" });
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

export function lossView(session) {
  const label = "Training and validation log loss against the number of trees";
  const surface = new Surface(session, { "aria-label": label }, () =>
    paintLosses(surface, session),
  );
  const numbers = el("div", { class: "numbers" });
  let readouts = [];

  function scrubTo(event) {
    if (event.buttons && surface.dataAt) session.scrub(surface.dataAt(event)[0]);
  }
  surface.canvas.addEventListener("pointerdown", scrubTo);
  surface.canvas.addEventListener("pointermove", scrubTo);

  session.on("run", () => {
    const { models } = session.run;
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
  session.on("stage", () => {
    for (const { values, number } of readouts) setText(number, decimal(values[session.stage], 4));
    surface.draw();
  });
  return card("losses", "Log loss, tree by tree", numbers, surface.node);
}
