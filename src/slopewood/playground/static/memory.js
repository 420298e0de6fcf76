// What outlasts a reload: the settings in the page's address, and the rest in the browser's storage.

const LINE_PREFIX = "line."; // Both lessons share one address.
const LINE_HASH = "#boosting-on-a-line";
const MARIMO_KEYS = [
  "access_token",
  "refresh_token",
  "session_id",
  "theme",
  "show-code",
  "view-as",
];

function prefixOf(view) {
  return view === "line" ? LINE_PREFIX : "";
}

function belongsTo(view, key) {
  return key.startsWith(LINE_PREFIX) === (view === "line") && !MARIMO_KEYS.includes(key);
}

export function readLink(view) {
  return [...new URLSearchParams(location.search)]
    .filter(([key]) => belongsTo(view, key))
    .map(([key, text]) => [key.slice(prefixOf(view).length), text]);
}

export function linkOpensOnLine() {
  return location.hash === LINE_HASH;
}

// Only what differs from `start` is written, which keeps links short. The link opens on `view`.
export function writeLink(view, settings, start) {
  const isKept = ([key]) => !belongsTo(view, key) && key !== "access_token";
  const kept = [...new URLSearchParams(location.search)].filter(isKept);
  const changed = Object.entries(settings)
    .filter(([name, text]) => text !== start[name])
    .map(([name, text]) => [prefixOf(view) + name, text]);
  const url = new URL(location.href);
  url.search = String(new URLSearchParams([...kept, ...changed])).replaceAll("%2C", ",");
  url.hash = view === "line" ? LINE_HASH : "";
  if (url.href !== location.href) history.replaceState(history.state, "", url);
}

// `storage` is "sessionStorage", which lasts as long as the tab, or "localStorage". A browser can
// refuse either, and the page then works but forgets.
export function recall(storage, key) {
  try {
    return JSON.parse(window[storage].getItem(`slopewood.${key}`));
  } catch {
    return null;
  }
}

export function remember(storage, key, value) {
  try {
    window[storage].removeItem(`slopewood.${key}`); // Or a refusal would leave the old value.
    window[storage].setItem(`slopewood.${key}`, JSON.stringify(value));
  } catch {}
}
