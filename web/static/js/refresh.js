// Fetches the page again and changes only what differs, so that focus, typing and playback go on.
// An element with `data-keep` belongs to a script, and is left alone for as long as its id stays the same.

import { sleep, toLogin } from "./api.js";
import { $ } from "./page.js";

const TIMEOUT_MS = 15000;
const MIN_PAUSE_MS = 1000;
const RECONNECT_MS = 5000;
const USER_ATTRIBUTES = ["open", "aria-busy"]; // A refresh must not close what the user opened.

let numRequested = 0;
let numShown = 0;

export async function refresh() {
  const number = ++numRequested;
  const [response, text] = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) })
    .then(async (answer) => [answer, await answer.text()])
    .catch(() => []);
  const isDown = !response || response.status >= 500;
  $("#unreachable").hidden = !isDown;
  if (isDown || number < numShown) return;
  if (response.redirected) return toLogin();
  numShown = number;
  const fresh = new DOMParser().parseFromString(text, "text/html");
  for (const part of ["#side", "#main"]) morph($(part), $(part, fresh));
  document.dispatchEvent(new Event("refreshed"));
}

export async function refreshEvery(seconds) {
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  for (;;) {
    await sleep(seconds * 1000);
    if (!document.hidden) await refresh();
  }
}

// A hidden tab closes its feed, since a browser opens only six connections to a server.
export async function refreshOnUpdates() {
  let feed = null;
  let isStale = false;
  let missedUpdates = false;
  const connect = () => {
    feed?.close();
    if (document.hidden) return void (missedUpdates = true);
    feed = new EventSource("/api/updates");
    feed.addEventListener("ready", () => (isStale ||= missedUpdates));
    for (const name of ["event", "alert", "removed"]) feed.addEventListener(name, () => (isStale = true));
    feed.onerror = () => {
      isStale = missedUpdates = true;
      if (feed.readyState === EventSource.CLOSED) setTimeout(connect, RECONNECT_MS);
    };
  };
  document.addEventListener("visibilitychange", connect);
  connect();
  for (;;) {
    await sleep(isStale ? MIN_PAUSE_MS : MIN_PAUSE_MS / 4);
    if (!isStale) continue;
    isStale = false;
    await refresh();
  }
}

function morph(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
  } else if (!(shown.hasAttribute("data-keep") && fresh.hasAttribute("data-keep"))) {
    copyAttributes(shown, fresh);
    morphChildren(shown, fresh);
  }
}

function copyAttributes(shown, fresh) {
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (USER_ATTRIBUTES.includes(name) || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
}

// Children are matched by id, or else by their order among nodes with the same name.
function morphChildren(shown, fresh) {
  const [old, wanted] = [byKey(shown), byKey(fresh)];
  for (const [key, node] of old) if (!wanted.has(key)) node.remove();
  let next = shown.firstChild;
  for (const [key, node] of wanted) {
    const kept = old.get(key);
    if (kept) morph(kept, node);
    // Moving an element would take the focus from it, so the text nodes before it are removed instead.
    while (kept?.tagName && next && !next.tagName) {
      next = next.nextSibling;
      (next ? next.previousSibling : shown.lastChild).remove();
    }
    if (kept && kept === next) next = next.nextSibling;
    else shown.insertBefore(kept ?? node, next);
  }
}

function byKey(parent) {
  const seen = new Map();
  const keyOf = (node) => {
    const kind = node.nodeName + (node.hasAttribute?.("data-keep") ? " kept" : "");
    return `${kind} ${seen.set(kind, (seen.get(kind) ?? 0) + 1).get(kind)}`;
  };
  return new Map([...parent.childNodes].map((node) => [node.id ? `#${node.id}` : keyOf(node), node]));
}
