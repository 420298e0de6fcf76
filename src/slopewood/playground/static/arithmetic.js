// The sums behind one node, written out. Each figure is computed from the rounded figures before
// it, so that a student with a calculator gets the same last digit.

import { decimal, el, signed } from "./dom.js";

const RESULT_DIGITS = 3;
const MAX_RESULT_DIGITS = 6;

export function axisName(tree, axis) {
  return ["x₁", "x₂"][axis] + (tree.angle ? "′" : "");
}

export function condition(tree, node, digits) {
  return `${axisName(tree, node.axis)} < ${decimal(node.threshold, digits)}`;
}

function rounded(value, digits) {
  return Number(value.toFixed(digits));
}

function penaltyOf(tree) {
  return Number(tree.penalty) || 0; // An edited lesson may leave it at "auto".
}

function roundedSums(tree, { rows, G, H }, digits) {
  [G, H] = [rounded(G, digits + 1), rounded(H, digits + 1)];
  return { rows, G, H, score: G && rounded(G ** 2 / (H + penaltyOf(tree)), digits) };
}

function sumsTable(parts, digits) {
  const heads = ["points", "G", "H", "G²/(H+λ)"].map((text) => el("th", { scope: "col" }, text));
  const lines = Object.entries(parts).map(([name, { rows, G, H, score }]) => {
    const cells = [rows, decimal(G, digits + 1), decimal(H, digits + 1), decimal(score, digits)];
    const data = cells.map((text) => el("td", {}, text));
    return el("tr", {}, el("th", { scope: "row" }, name), data);
  });
  return el("table", {}, el("tr", {}, el("td"), heads), lines);
}

function formula(working, result) {
  return el("p", { class: "formula" }, `${working} = `, el("strong", {}, result));
}

function note(text) {
  return el("p", { class: "note" }, text);
}

function explainSplit(tree, node) {
  // A small gain gets more digits, or rounding could make it zero or negative.
  const needed = node.gain > 0 ? Math.ceil(-Math.log10(node.gain)) + 1 : 0;
  const digits = Math.min(Math.max(RESULT_DIGITS, needed), MAX_RESULT_DIGITS);
  const [yes, no] = [node.left, node.right].map((child) => roundedSums(tree, child, digits));
  const both = roundedSums(tree, { rows: node.rows, G: yes.G + no.G, H: yes.H + no.H }, digits);
  const [left, right, whole] = [yes, no, both].map(({ score }) => decimal(score, digits));
  const gain = yes.score + no.score - both.score;
  return [
    el("h4", {}, `Split: is ${condition(tree, node, 3)}?`),
    sumsTable({ yes, no, both }, digits),
    formula(`gain = ${left} + ${right} − ${whole}`, decimal(gain, digits)),
  ];
}

function explainConstantLeaf(tree, node, { G, H }) {
  if (node.value === 0 && node.H < tree.minHessian) {
    return [
      formula("output", "0"),
      note(
        `This tree adds nothing. Its H is below ${tree.minHessian}, the least that a leaf needs ` +
          "(min_child_weight), because dividing by so small an H could give a huge step.",
      ),
    ];
  }
  const step = (sums) => (-tree.rate * sums.G) / (sums.H + penaltyOf(tree));
  const [above, below] = [G, H].map((sum) => decimal(sum, RESULT_DIGITS + 1));
  const working = `−η·G/(H+λ) = −${tree.rate} × ${G < 0 ? `(${above})` : above} / (${below} + λ)`;
  const isChanged = Math.abs(step(node) - node.value) > 1e-4 * (1 + Math.abs(node.value));
  return [
    formula(working, signed(step({ G, H }), RESULT_DIGITS)),
    isChanged &&
      note(`Other parameters in the lesson's code change this to ${signed(node.value)}.`),
  ];
}

function explainLinearLeaf(tree, node) {
  const spaced = (value, digits) => signed(value, digits).replace(/^./, "$& ");
  const terms = node.slopes.map(
    ([axis, slope, centre]) => `${spaced(slope)}·(${axisName(tree, axis)} ${spaced(-centre, 2)})`,
  );
  return [
    formula("output", [decimal(node.intercept), ...terms].join(" ")),
    note("Beyond the leaf's points, the plane stays level."),
  ];
}

function explainLeaf(tree, node) {
  const leaf = roundedSums(tree, node, RESULT_DIGITS);
  return [
    el("h4", {}, node.slopes ? "Linear leaf" : "Leaf"),
    sumsTable({ leaf }, RESULT_DIGITS),
    ...(node.slopes ? explainLinearLeaf(tree, node) : explainConstantLeaf(tree, node, leaf)),
  ];
}

export function explainNode(tree, node) {
  const degrees = Math.round((tree.angle * 180) / Math.PI);
  const turn = tree.angle ? ` This tree sees the points turned by ${degrees}°.` : "";
  return [
    ...(node.left ? explainSplit(tree, node) : explainLeaf(tree, node)),
    note(`λ = ${penaltyOf(tree)}.${turn}`),
  ];
}
