// A canvas that stays sharp at any size, with the few drawing steps that the views share.

import { el } from "./dom.js";

export const HAIRLINE = 0.95; // Lines under one pixel wide are drawn much faster.
const STAMP_STEPS = 8; // Sizes of dot per pixel of radius.

function drawStamp(inner, outer, colour) {
  const half = Math.ceil(outer);
  const canvas = new OffscreenCanvas(2 * half, 2 * half);
  const context = canvas.getContext("2d");
  for (const [radius, fill] of [
    [outer, "#fff"],
    [inner, colour],
  ]) {
    context.beginPath();
    context.arc(half, half, radius, 0, 2 * Math.PI);
    context.fillStyle = fill;
    context.fill();
  }
  return { picture: canvas.transferToImageBitmap(), half };
}

export class Surface {
  // `paint` draws in CSS pixels. It runs on `draw()` and whenever the size changes.
  constructor(store, attributes, paint) {
    this.store = store;
    this.paint = paint;
    this.canvas = el("canvas", { role: "img", ...attributes });
    this.node = el("div", { class: "surface" }, this.canvas);
    // An opaque canvas spares the browser from drawing what lies behind it.
    this.context = this.canvas.getContext("2d", { alpha: false });
    const observer = new ResizeObserver(([entry]) => this.resize(entry));
    observer.observe(this.node);
    store.signal.addEventListener("abort", () => observer.disconnect());
  }

  resize({ contentRect: { width, height }, devicePixelContentBoxSize }) {
    this.scale = devicePixelRatio;
    this.stamps = {};
    this.em = parseFloat(getComputedStyle(this.node).fontSize) || 0;
    // A canvas that is even one pixel off is resampled in every frame. Safari lacks the exact size.
    const [exact] = devicePixelContentBoxSize ?? [];
    this.canvas.width = exact?.inlineSize ?? Math.round(width * this.scale);
    this.canvas.height = exact?.blockSize ?? Math.round(height * this.scale);
    this.width = this.canvas.width / this.scale;
    this.height = this.canvas.height / this.scale;
    this.draw();
  }

  get theme() {
    return this.store.theme;
  }

  // Drawing text forces a layout. Waiting for the other views' changes makes that one layout.
  draw() {
    if (!this.pending) queueMicrotask(() => this.drawNow());
    this.pending = true;
  }

  drawNow() {
    this.pending = false;
    if (!this.width) return;
    this.context.reset();
    this.weight = null;
    this.context.scale(this.scale, this.scale);
    this.context.lineJoin = "round";
    this.context.fillStyle = this.theme.paper;
    this.context.fillRect(0, 0, this.width, this.height);
    if (this.store.run) this.paint(this);
  }

  // Map data coordinates onto the canvas, less a margin in ems for the axes' labels.
  frame([x0, x1], [y0, y1], [top, right, bottom, left] = [0, 0, 0, 0]) {
    const { em } = this;
    const box = { left: left * em, top: top * em };
    box.width = this.width - (left + right) * em;
    box.height = this.height - (top + bottom) * em;
    this.box = box;
    this.x = (x) => box.left + ((x - x0) / (x1 - x0)) * box.width;
    this.y = (y) => box.top + ((y1 - y) / (y1 - y0)) * box.height;
    this.dataAt = ({ clientX, clientY }) => {
      const { left, top } = this.canvas.getBoundingClientRect();
      return [
        x0 + ((clientX - left - box.left) / box.width) * (x1 - x0),
        y1 - ((clientY - top - box.top) / box.height) * (y1 - y0),
      ];
    };
  }

  clipToFrame() {
    const { left, top, width, height } = this.box;
    this.context.beginPath();
    this.context.rect(left, top, width, height);
    this.context.clip();
  }

  // Stroke the path that `trace` adds to the context.
  stroke(trace, colour, width = 1, dashes = []) {
    const { context } = this;
    context.beginPath();
    trace(context);
    context.strokeStyle = colour;
    context.lineWidth = width;
    context.setLineDash(dashes);
    context.stroke();
    context.setLineDash([]);
  }

  // A line through points in data coordinates.
  line(points, ...style) {
    this.stroke((path) => points.forEach(([x, y]) => path.lineTo(this.x(x), this.y(y))), ...style);
  }

  disc(x, y, radius, colour) {
    this.context.beginPath();
    this.context.arc(x, y, radius, 0, 2 * Math.PI);
    this.context.fillStyle = colour;
    this.context.fill();
  }

  // Two discs, because filling is much cheaper than stroking without a graphics card.
  dot(x, y, radius, colour) {
    this.disc(x, y, radius + 1.25, this.theme.paper);
    this.disc(x, y, radius, colour);
  }

  // A dot with a white rim, copied from a small picture of it. For hundreds of dots this is much
  // cheaper than filling circles. The copy goes to whole pixels, so that it is not resampled.
  stamp(x, y, radius, colour, rimWidth) {
    const { scale } = this;
    const steps = Math.round(radius * STAMP_STEPS);
    const inner = (scale * steps) / STAMP_STEPS;
    const sizes = (this.stamps[colour] ??= []);
    const { picture, half } = (sizes[steps] ??= drawStamp(inner, inner + scale * rimWidth, colour));
    const left = Math.round(x * scale - half) / scale;
    const top = Math.round(y * scale - half) / scale;
    this.context.drawImage(picture, left, top, (2 * half) / scale, (2 * half) / scale);
  }

  ring(x, y, radius, colour, width = 2) {
    this.stroke((path) => path.arc(x, y, radius, 0, 2 * Math.PI), colour, width);
  }

  text(text, x, y, { align = "center", colour = this.theme.muted, weight = 400 } = {}) {
    const { context } = this;
    if (weight !== this.weight) context.font = `${weight} ${0.85 * this.em}px ${this.theme.family}`;
    this.weight = weight;
    context.textAlign = align;
    context.textBaseline = "middle";
    context.fillStyle = colour;
    context.fillText(text, x, y);
  }

  axes(xTicks, yTicks) {
    const { left, top, width, height } = this.box;
    const caption = (value) =>
      Math.abs(value) < 1000
        ? String(value).replace("-", "−")
        : value.toExponential().replace("+", "");
    this.context.fillStyle = this.theme.line;
    for (const y of yTicks) this.context.fillRect(left, Math.round(this.y(y)), width, 1);
    for (const y of yTicks) this.text(caption(y), left - 6, this.y(y), { align: "right" });
    for (const x of xTicks) this.text(caption(x), this.x(x), top + height + 0.8 * this.em);
  }

  // Fill the canvas with a square grid of colour levels.
  image(levels, side) {
    if (this.pixels?.width !== side) {
      this.pixels = new ImageData(side, side);
      this.small = new OffscreenCanvas(side, side);
    }
    const packed = new Uint32Array(this.pixels.data.buffer);
    const { ramp } = this.theme;
    for (let i = 0; i < levels.length; i++) packed[i] = ramp[levels[i]];
    this.small.getContext("2d").putImageData(this.pixels, 0, 0);
    // The outer grid points lie on the frame's edge, so half of each outer pixel is cut off.
    this.context.drawImage(this.small, 0.5, 0.5, side - 1, side - 1, 0, 0, this.width, this.height);
  }
}

// About `count` round numbers from `low` to `high`.
export function ticks(low, high, count) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const values = [];
  for (let i = Math.ceil(low / step); i * step <= high; i++) {
    values.push(Number((i * step).toPrecision(6)));
  }
  return values;
}
