// Settings in the page's address. The line lesson's names carry a prefix, so both can share it.

const LINE_PREFIX = "line.";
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

// Only what differs from `start` is written, which keeps links short.
export function writeLink(view, settings, start) {
  const kept = [...new URLSearchParams(location.search)].filter(([key]) => !belongsTo(view, key));
  const changed = Object.entries(settings)
    .filter(([name, text]) => text !== start[name])
    .map(([name, text]) => [prefixOf(view) + name, text]);
  const url = new URL(location.href);
  url.search = String(new URLSearchParams([...kept, ...changed])).replaceAll("%2C", ",");
  if (url.href !== location.href) history.replaceState(history.state, "", url);
}
