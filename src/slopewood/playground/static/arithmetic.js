// The sums behind one node, written out. The results shown are the engine's own numbers.

import { decimal, el, signed } from "./dom.js";

export function axisName(tree, axis) {
  return ["x₁", "x₂"][axis] + (tree.angle ? "′" : "");
}

export function question(tree, node, digits) {
  return `${axisName(tree, node.axis)} < ${decimal(node.threshold, digits)}`;
}

function sumsTable(tree, nodes) {
  const score = (node) => node.G ** 2 / (node.H + tree.penalty);
  const heads = ["points", "G", "H", "G²/(H+λ)"].map((text) => el("th", { scope: "col" }, text));
  const rows = Object.entries(nodes).map(([name, node]) => {
    const cells = [String(node.rows), decimal(node.G, 2), decimal(node.H, 2), decimal(score(node))];
    return el(
      "tr",
      {},
      el("th", { scope: "row" }, name),
      cells.map((text) => el("td", {}, text)),
    );
  });
  const table = el("table", {}, el("tr", {}, el("td"), heads), rows);
  return { table, scores: Object.values(nodes).map((node) => decimal(score(node))) };
}

function formula(working, result) {
  return el("p", { class: "formula" }, `${working} = `, el("strong", {}, result));
}

function explainSplit(tree, node) {
  const { table, scores } = sumsTable(tree, { yes: node.left, no: node.right, both: node });
  return [
    el("h4", {}, `Split: is ${question(tree, node, 3)}?`),
    table,
    formula(`gain = ${scores[0]} + ${scores[1]} − ${scores[2]}`, decimal(node.gain)),
  ];
}

function explainLeaf(tree, node) {
  const { table } = sumsTable(tree, { leaf: node });
  if (!node.slopes) {
    const working = `−η·G/(H+λ) = −${tree.rate} × ${decimal(node.G, 2)} / ${decimal(node.H, 2)}`;
    return [el("h4", {}, "Leaf"), table, formula(working, signed(node.value))];
  }
  const spaced = (value, digits) => signed(value, digits).replace(/^./, "$& ");
  const terms = node.slopes.map(
    ([axis, slope, centre]) => `${spaced(slope)}·(${axisName(tree, axis)} ${spaced(-centre, 2)})`,
  );
  return [
    el("h4", {}, "Linear leaf"),
    table,
    formula("output", [decimal(node.intercept), ...terms].join(" ")),
    el("p", { class: "note" }, "Beyond the leaf's own points, the plane stays level."),
  ];
}

export function explainNode(tree, node) {
  const turn = `This tree sees the points turned by ${Math.round((tree.angle * 180) / Math.PI)}°.`;
  return [
    ...(node.left ? explainSplit(tree, node) : explainLeaf(tree, node)),
    tree.angle ? el("p", { class: "note" }, turn) : null,
  ];
}
