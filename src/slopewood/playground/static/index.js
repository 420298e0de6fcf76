// The two ways in: as a widget that talks to Python, and as a saved page that does not.

import { el } from "./dom.js";
import { lineView } from "./line.js";
import { planeView } from "./plane.js";
import { Session, connect } from "./session.js";
import { statusView } from "./status.js";
import { readTheme, watchTheme } from "./theme.js";
import { unpack } from "./unpack.js";

const VIEWS = { plane: planeView, line: lineView };

function mount(parent, session) {
  const root = el("div", { class: "slopewood", "data-view": session.spec.view });
  // Notebooks would take the arrow keys and Enter to move between cells.
  root.addEventListener("keydown", (event) => {
    if (!event.ctrlKey && !event.metaKey) event.stopPropagation();
  });
  root.append(statusView(session, root), VIEWS[session.spec.view](session));
  parent.append(root);

  function applyTheme() {
    session.theme = readTheme(root);
    if (session.run) session.show(session.run);
  }
  // Jupyter attaches the element later, and only then does it inherit the page's colours.
  const attached = new ResizeObserver(() => {
    if (!root.clientWidth) return;
    applyTheme();
    attached.disconnect();
  });
  attached.observe(root);
  applyTheme();
  watchTheme(applyTheme, session.signal);
  session.emit("settings");
}

export async function showSaved(parent, base64) {
  const { spec, run } = await unpack(Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)));
  const session = new Session(spec, null, new AbortController().signal);
  session.state = "ready";
  mount(parent, session);
  session.show(run);
}

export default {
  render({ model, el: parent }) {
    const lifetime = new AbortController();
    const session = new Session(
      model.get("spec"),
      connect(model, lifetime.signal),
      lifetime.signal,
    );
    mount(parent, session);
    session.open();
    return () => lifetime.abort();
  },
};
