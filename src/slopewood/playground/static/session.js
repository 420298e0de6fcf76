// One widget's state: its settings, the run that Python made from them, and who to tell.

import { clamp, uniqueName } from "./dom.js";
import { readLink, writeLink } from "./link.js";
import { unpack } from "./unpack.js";

const LINK_DELAY_MS = 200; // Browsers limit how often the address may be rewritten.

// Turn anywidget's messages into questions with answers.
export function connect(model, signal) {
  const waiting = new Map();
  function receive(content, buffers) {
    const question = waiting.get(content.id);
    waiting.delete(content.id);
    if (content.error) question?.reject(new Error(content.error));
    else question?.resolve({ ...content, bytes: buffers?.[0] });
  }
  model.on("msg:custom", receive);
  signal.addEventListener("abort", () => model.off("msg:custom", receive));
  return (kind, content, buffers = []) =>
    new Promise((resolve, reject) => {
      const id = uniqueName();
      waiting.set(id, { resolve, reject });
      model.send({ id, kind, ...content }, undefined, buffers);
    });
}

// Events: "settings" when a control should change, "run" for a new fit or theme, "stage" when the
// pictures should be redrawn (also after each "run"), and "status".
export class Session {
  constructor(spec, ask, signal) {
    Object.assign(this, { spec, ask, signal });
    this.settings = { ...spec.start };
    this.columns = null;
    this.run = null;
    this.state = "opening";
    this.problems = [];
    this.listeners = { settings: [], run: [], stage: [], status: [] };
  }

  get offline() {
    return !this.ask;
  }

  // The run on screen may be shorter than the one that has been asked for.
  get stage() {
    return Math.min(Number(this.settings.stage), this.run?.stages ?? Infinity);
  }

  get request() {
    return { settings: { ...this.settings }, columns: this.columns };
  }

  refits(name) {
    return name !== "stage" && this.spec.controls[name].refits !== false;
  }

  canChange(name) {
    if (this.state === "opening" || this.settings.lock.split(",").includes(name)) return false;
    return !(this.offline && this.refits(name));
  }

  on(event, listener) {
    this.listeners[event].push(listener);
  }

  emit(...events) {
    for (const event of events) this.listeners[event].forEach((listener) => listener());
  }

  async open() {
    const link = this.spec.useUrl ? readLink(this.spec.view) : [];
    const { settings, problems } = await this.ask("open", { link });
    this.settings = settings;
    if (problems.length) this.report("Part of the link was not used.", ...problems);
    this.refit();
    this.emit("settings");
  }

  report(...problems) {
    this.problems = problems;
    this.emit("status");
  }

  set(changes) {
    const names = Object.keys(changes).filter((name) => changes[name] !== this.settings[name]);
    if (!names.length) return;
    Object.assign(this.settings, changes);
    const { stage, trees = stage } = this.settings;
    this.settings.stage = String(Math.min(stage, trees));
    this.emit("settings");
    if (names.some((name) => this.refits(name))) {
      this.report();
      this.refit();
    } else if (this.run) this.emit("stage");
    clearTimeout(this.linkTimer);
    this.linkTimer = setTimeout(() => this.saveLink(), LINK_DELAY_MS);
  }

  scrub(stage) {
    if (!this.run || !this.canChange("stage")) return;
    this.set({ stage: String(clamp(Math.round(stage), 0, this.run.stages)) });
  }

  saveLink() {
    if (this.spec.useUrl) writeLink(this.spec.view, this.settings, this.spec.start);
  }

  // One fit at a time. Changes made meanwhile, as by a drag, collapse into one more fit.
  async refit() {
    this.outdated = true;
    if (this.state === "busy") return;
    this.setState("busy");
    let failure = null;
    while (this.outdated) {
      this.outdated = false;
      try {
        const { bytes } = await this.ask("run", this.request);
        this.show(await unpack(bytes));
        failure = null;
      } catch (error) {
        failure = error;
      }
    }
    if (failure) this.report(failure.message);
    this.setState(failure ? "failed" : "ready");
  }

  show(run) {
    this.run = run;
    this.emit("run", "stage");
  }

  setState(state) {
    this.state = state;
    this.emit("status");
  }
}
