// One widget's state: its settings, the student's file, and the run that Python made from them.

import { unpack } from "./connection.js";
import { clamp } from "./dom.js";
import { readLink, recall, remember, writeLink } from "./memory.js";

export const FILE_DATASET = "csv";
const LINK_DELAY_MS = 200; // Browsers limit how often the address may be rewritten.
const RETRY_MS = 1000;
const NO_FILE = "This link was made with a file, and a link cannot carry one. Load the file here.";

// Listeners hear "settings" when a control should change, "run" for a new fit or theme, "stage"
// when the pictures should be redrawn (also after each "run"), "status", and "play".
export class Store {
  constructor(spec, connection, signal) {
    Object.assign(this, { spec, connection, signal });
    this.settings = { ...spec.start };
    this.file = null;
    this.run = null;
    this.state = "opening";
    this.isDisconnected = false;
    this.isPlaying = false;
    this.problems = [];
    this.actions = [];
    this.listeners = { settings: [], run: [], stage: [], status: [], play: [] };
  }

  get isSavedPage() {
    return !this.connection;
  }

  // The run on screen may be shorter than the one that has been asked for.
  get stage() {
    return Math.min(Number(this.settings.stage), this.run?.stages ?? Infinity);
  }

  get locks() {
    return this.settings.lock.split(",").filter(Boolean);
  }

  get usesFile() {
    return this.settings.dataset === FILE_DATASET;
  }

  refits(name) {
    return name !== "stage" && this.spec.controls[name].refits !== false;
  }

  // Why a setting cannot be changed, or "".
  whyFixed(name) {
    if (this.locks.includes(name)) return "Locked for this lesson.";
    if (this.isSavedPage && this.refits(name)) return "Fixed in a saved page.";
    if (name === "noise" && this.usesFile) return "Your file's labels are never flipped.";
    return "";
  }

  canChange(name) {
    return this.state !== "opening" && !this.whyFixed(name);
  }

  on(event, listener) {
    this.listeners[event].push(listener);
  }

  emit(...events) {
    for (const event of events) this.listeners[event].forEach((listener) => listener());
  }

  // Repeat a request until Python answers. Each try carries the settings of that moment.
  async ask(kind, content = {}) {
    let bytes;
    while (!bytes) {
      const request = { view: this.spec.view, kind, settings: { ...this.settings } };
      const file = this.usesFile ? this.file : null;
      bytes = await this.connection.send({ ...request, file, ...content }).catch(() => null);
      if (this.isDisconnected !== !bytes) {
        this.isDisconnected = !bytes;
        this.emit("status");
      }
      if (!bytes) await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      if (this.signal.aborted) return new Promise(() => {}); // The widget is gone.
    }
    const reply = await unpack(bytes);
    if (reply.error) throw Object.assign(new Error(reply.error), { choices: reply.choices });
    return reply;
  }

  async open() {
    const { useUrl, view } = this.spec;
    const { settings, problems } = await this.ask("open", { link: useUrl ? readLink(view) : [] });
    this.settings = settings;
    this.file = useUrl ? recall("sessionStorage", `${view}.file`) : null;
    if (this.usesFile && !this.file) {
      const lock = this.locks.filter((name) => name !== "dataset").join(",");
      Object.assign(settings, { dataset: Object.keys(this.spec.thumbnails)[0], added: "", lock });
      problems.push(NO_FILE);
    }
    if (problems.length) this.report(["Part of the link was not used.", ...problems]);
    this.refit();
    this.emit("settings");
  }

  // `actions` become buttons under the message. Each is a label and a function.
  report(problems = [], actions = []) {
    Object.assign(this, { problems, actions });
    this.emit("status");
  }

  // A change by the student. It stops Play, unless it only changes how the pictures look.
  set(changes) {
    if (Object.keys(changes).some((name) => name === "stage" || this.refits(name))) {
      this.setPlaying(false);
    }
    this.apply(changes);
  }

  apply(changes) {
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

  setPlaying(isPlaying) {
    if (this.isPlaying === isPlaying) return;
    this.isPlaying = isPlaying;
    this.emit("play");
  }

  // Points added to one data set would be wrong labels on the next, so they are removed.
  useDataset(dataset) {
    this.set({ dataset, ...(this.canChange("added") && { added: "" }) });
  }

  // Have Python read a file: its name, its content in base64, and answers to the reader's questions.
  async loadFile(file) {
    try {
      const { names, columns } = await this.ask("table", { file });
      // An answer can improve the suggested columns, but it should not undo the student's choice.
      const keepsColumns = file.isChosen && String(names) === String(file.names);
      this.useFile({ ...file, names, columns: keepsColumns ? file.columns : columns });
    } catch (error) {
      this.report(
        [`${file.name} cannot be used as it is.`, error.message],
        this.answers(file, error),
      );
    }
  }

  useFile(file) {
    this.file = file;
    if (this.spec.useUrl) remember("sessionStorage", `${this.spec.view}.file`, file);
    const before = JSON.stringify(this.settings);
    this.useDataset(FILE_DATASET);
    if (JSON.stringify(this.settings) !== before) return;
    this.report();
    this.refit();
    this.emit("settings");
  }

  // The actions that read a file again, one for each choice that a question offers.
  answers(file, { choices = [] }) {
    return choices.map((choice) => [
      choice[0],
      () => this.loadFile({ ...file, answers: [...file.answers, choice] }),
    ]);
  }

  saveLink() {
    if (this.spec.useUrl) writeLink(this.spec.view, this.settings, this.spec.start);
  }

  // One fit at a time. Changes made meanwhile, as by a drag, collapse into one more fit.
  async refit() {
    this.isOutdated = true;
    if (this.state === "busy") return;
    this.setState("busy");
    let failure = null;
    while (this.isOutdated) {
      this.isOutdated = false;
      try {
        this.show(await this.ask("run"));
        failure = null;
      } catch (error) {
        failure = error;
      }
    }
    if (failure) this.report([failure.message], this.answers(this.file, failure));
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
