// Colours for the canvases, following the page that hosts the widget.

export const CLASS_COLOURS = ["#2676b8", "#ed8b23"];
export const MIDDLE_LEVEL = 127; // Python sends colours as levels from 0 to twice this.

function channels(colour) {
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  context.fillStyle = colour;
  context.fillRect(0, 0, 1, 1);
  return context.getImageData(0, 0, 1, 1).data;
}

// One packed pixel for each level: blue, through the neutral colour, to orange.
function colourRamp(neutral) {
  const [middle, ...ends] = [neutral, ...CLASS_COLOURS].map(channels);
  const bytes = new Uint8ClampedArray(256 * 4);
  for (let level = 0; level < 256; level++) {
    const share = Math.abs(level - MIDDLE_LEVEL) / MIDDLE_LEVEL;
    const end = ends[Number(level > MIDDLE_LEVEL)];
    for (let i = 0; i < 4; i++) bytes[4 * level + i] = middle[i] + share * (end[i] - middle[i]);
  }
  return new Uint32Array(bytes.buffer);
}

export function rampColour(theme, signedShare) {
  const level = Math.round(MIDDLE_LEVEL * (1 + Math.max(-1, Math.min(1, signedShare))));
  const [red, green, blue] = new Uint8Array(theme.ramp.buffer, 4 * level, 3);
  return `rgb(${red} ${green} ${blue})`;
}

// marimo, Jupyter and the system announce dark mode differently, but all make the text light.
export function readTheme(root) {
  const [red, green, blue] = channels(getComputedStyle(root.parentNode).color);
  root.dataset.theme = red + green + blue > 384 ? "dark" : "light";
  const style = getComputedStyle(root);
  const names = ["ink", "muted", "line", "paper", "neutral", "accent", "shade"];
  const theme = Object.fromEntries(
    names.map((name) => [name, style.getPropertyValue(`--${name}`)]),
  );
  return { ...theme, ramp: colourRamp(theme.neutral), family: style.fontFamily };
}

export function watchTheme(onChange, signal) {
  const soon = () => requestAnimationFrame(onChange);
  const observer = new MutationObserver(soon);
  observer.observe(document.body, { attributeFilter: ["class", "data-jp-theme-light"] });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", soon, { signal });
  signal.addEventListener("abort", () => observer.disconnect());
}
