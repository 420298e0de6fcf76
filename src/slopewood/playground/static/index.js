// The two ways in: as a widget that talks to Python, and as a saved page that does not.

import { connect, unpack } from "./connection.js";
import { el } from "./dom.js";
import { lineView } from "./line.js";
import { planeView } from "./plane.js";
import { Store } from "./store.js";
import { readTheme, watchTheme } from "./theme.js";
import { transportView } from "./transport.js";

const VIEWS = { plane: planeView, line: lineView };

function mount(parent, store) {
  const root = el("div", { class: "slopewood", "data-view": store.spec.view });
  // Notebooks would take the arrow keys and Enter to move between cells.
  root.addEventListener("keydown", (event) => {
    if (!event.ctrlKey && !event.metaKey) event.stopPropagation();
  });
  root.append(transportView(store, root), VIEWS[store.spec.view](store));
  parent.append(root);

  function applyTheme() {
    store.theme = readTheme(root);
    if (store.run) store.show(store.run);
  }
  // Jupyter attaches the element later, and only then does it inherit the page's colours.
  const attached = new ResizeObserver(() => {
    if (!root.clientWidth) return;
    applyTheme();
    attached.disconnect();
  });
  attached.observe(root);
  applyTheme();
  watchTheme(applyTheme, store.signal);
  store.emit("settings");
}

export async function showSaved(parent, base64) {
  const { spec, run } = await unpack(Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)));
  const store = new Store(spec, null, new AbortController().signal);
  store.state = "ready";
  mount(parent, store);
  store.show(run);
}

export default {
  render({ model, el: parent }) {
    const lifetime = new AbortController();
    const store = new Store(model.get("spec"), connect(model, lifetime.signal), lifetime.signal);
    mount(parent, store);
    store.open();
    return () => lifetime.abort();
  },
};
