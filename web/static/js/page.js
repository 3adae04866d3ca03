// Helpers that every page uses: DOM look-ups, toasts, dialogs and keyboard shortcuts.

const TOAST_MS = 5000;

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
export const make = (tag, properties = {}) => Object.assign(document.createElement(tag), properties);
export const formatCount = (count, one) => `${count} ${one}${count === 1 ? "" : "s"}`;

// Adds a delegated listener, which also covers elements that a refresh adds.
export function on(type, selector, handle) {
  document.addEventListener(type, (event) => {
    const target = event.target.closest?.(selector);
    if (target) handle(target, event);
  });
}

export function toast(text, tone = "") {
  const note = make("p", { textContent: text, className: tone });
  $("#toasts").append(note);
  setTimeout(() => note.remove(), tone ? 2 * TOAST_MS : TOAST_MS);
}

export function confirmed(question, buttonText) {
  const dialog = $("#confirm");
  $("p", dialog).textContent = question;
  $("[value=yes]", dialog).textContent = buttonText;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((done) => (dialog.onclose = () => done(dialog.returnValue === "yes")));
}

// Runs `work` with the button shown as busy. An error is shown in its form, or else as a toast.
export async function runAction(button, work, place = button.closest("form")) {
  if (button.hasAttribute("aria-busy")) return;
  const problem = place && $(".problem", place);
  if (problem) problem.textContent = "";
  button.setAttribute("aria-busy", "true");
  try {
    await work();
  } catch (error) {
    if (error.name === "AbortError") return;
    if (problem) problem.textContent = error.message;
    else toast(error.message, "bad");
  } finally {
    button.removeAttribute("aria-busy");
  }
}

export function download(exported) {
  const href = `/api/exports/${exported.id}?${new URLSearchParams({ name: exported.name })}`;
  make("a", { href, download: exported.name }).click();
  const hasGaps = exported.exports.some((each) => each.gaps.length);
  toast(hasGaps ? "Exported, but part of that time has no footage." : "Exported.");
}

// Returns the pressed key, unless it is meant for a field, a dialog or the browser.
export function shortcut(press) {
  const isTyping = press.target.matches("textarea, select, input:not([type=checkbox], [type=range])");
  return isTyping || press.ctrlKey || press.metaKey || press.altKey || $("dialog[open]") ? null : press.key;
}

// Runs now, and again after each refresh.
export function onRender(work) {
  work();
  document.addEventListener("refreshed", work);
}
