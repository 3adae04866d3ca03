// What any page does to speak to its reader.

const TOAST_MS = 5000;

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
export const make = (tag, properties = {}) => Object.assign(document.createElement(tag), properties);
export const counted = (count, one) => `${count} ${one}${count === 1 ? "" : "s"}`;

// By delegation, so that it also holds for what a refresh brings.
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

export function confirmed(question, deed) {
  const dialog = $("#confirm");
  $("p", dialog).textContent = question;
  $("[value=yes]", dialog).textContent = deed;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((done) => (dialog.onclose = () => done(dialog.returnValue === "yes")));
}

// Shows the button as busy meanwhile, and any failure in its form or else as a toast.
export async function attempt(button, work, place = button.closest("form")) {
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

export function download(parcel) {
  const href = `/api/exports/${parcel.id}?${new URLSearchParams({ name: parcel.name })}`;
  make("a", { href, download: parcel.name }).click();
  const hasGaps = parcel.exports.some((each) => each.gaps.length);
  toast(hasGaps ? "Exported, but part of that time has no footage." : "Exported.");
}

// The key, unless it is meant for a field, a dialog or the browser.
export function shortcut(press) {
  const isTyping = press.target.matches("textarea, select, input:not([type=checkbox], [type=range])");
  return isTyping || press.ctrlKey || press.metaKey || press.altKey || $("dialog[open]") ? null : press.key;
}

// Runs now, and again after each refresh.
export function whenShown(work) {
  work();
  document.addEventListener("refreshed", work);
}
