// Selecting events and alerts, and acting on them by button or by key.

import { UserError, call } from "./api.js";
import { deleteEvents } from "./deleting.js";
import { $, $$, download, formatCount, on, onRender, runAction, shortcut, toast } from "./page.js";
import { stopClipPreview } from "./clip_preview.js";
import { refresh } from "./refresh.js";

const items = () => $$("#main .item");
const box = (item) => $(".pick input", item);
const selected = () => items().filter((item) => box(item).checked);
const inFocus = () => document.activeElement.closest(".item");
const eventsOf = (chosen) => [...new Set(chosen.flatMap((item) => JSON.parse(item.dataset.events)))];

function requireAny(ids, what) {
  if (!ids.length) throw new UserError(`There is no ${what} in the selection`);
  return ids;
}

async function mark(chosen, state) {
  const ids = requireAny([...new Set(chosen.map((item) => Number(item.dataset.alert)).filter(Boolean))], "alert");
  await call("POST", "/api/alerts/mark", { ids, state });
  toast(`${state === "wrong" ? "Marked wrong" : "Acknowledged"}: ${formatCount(ids.length, "alert")}.`);
}

async function protect(chosen) {
  const isOn = !chosen.every((item) => "protected" in item.dataset);
  const ids = requireAny(eventsOf(chosen), "event");
  await call("POST", "/api/events/protect", { ids, protected: isOn });
  toast(`${isOn ? "Protected" : "No longer protected"}: ${formatCount(ids.length, "event")}.`);
}

// The dialog gives the focus back to a card whose clip is about to go, so that must stop playing.
const remove = (chosen) => deleteEvents(requireAny(eventsOf(chosen), "event"), stopClipPreview);

const ACTIONS = {
  a: (chosen) => mark(chosen, "acknowledged"),
  w: (chosen) => mark(chosen, "wrong"),
  p: protect,
  e: async (chosen) => download(await call("POST", "/api/exports", { ids: requireAny(eventsOf(chosen), "event") })),
  Delete: remove,
};

async function act(key) {
  const [button, focused] = [$(`#bulk [data-key="${key}"]`), inFocus()];
  const chosen = selected().length ? selected() : [focused].filter(Boolean);
  if (!button || !chosen.length) return;
  const place = items().indexOf(focused);
  await runAction(button, async () => {
    await ACTIONS[key](chosen);
    pick(chosen, false);
    await refresh();
    if (focused && !focused.isConnected) focusAt(place);
  });
}

function focusAt(place) {
  const item = items()[Math.max(0, Math.min(place, items().length - 1))];
  if (item) $("a.open", item).focus();
}

function pick(chosen, isOn) {
  for (const item of chosen) box(item).checked = isOn;
  showSelection();
}

function showSelection() {
  const chosen = selected();
  $("#bulk").hidden = !chosen.length;
  $("#num-picked").textContent = `${chosen.length} selected`;
  const label = $("#bulk [data-key=p] span");
  if (label) label.textContent = chosen.every((item) => "protected" in item.dataset) ? "Unprotect" : "Protect";
}

const MOVES = {
  j: () => focusAt(items().indexOf(inFocus()) + 1),
  k: () => focusAt(items().indexOf(inFocus()) - 1),
  x: () => inFocus() && pick([inFocus()], !box(inFocus()).checked),
  "*": () => pick(items(), true),
  Escape: () => pick(items(), false),
  "/": () => $("[type=search]")?.focus(),
  "?": () => $("#keys").showModal(),
  Backspace: () => act("Delete"), // It is the key that a Mac calls Delete.
};
const press = (key) => (key in MOVES ? MOVES[key]() : act(key));

let lastSelected = null;
on("click", ".pick input", (input, click) => {
  const [from, to] = [lastSelected, input.closest(".item")].map((item) => items().indexOf(item));
  if (click.shiftKey && from >= 0) pick(items().slice(Math.min(from, to), Math.max(from, to) + 1), input.checked);
  lastSelected = input.closest(".item");
  showSelection();
});
on("click", "#bulk [data-key]", (button) => press(button.dataset.key));
document.addEventListener("keydown", (event) => {
  const key = shortcut(event);
  if (!(key in MOVES || key in ACTIONS) || (event.repeat && key in ACTIONS)) return;
  event.preventDefault();
  press(key);
});
onRender(showSelection);
