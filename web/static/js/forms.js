// Sends any form or button that has `data-api="METHOD /path"` as JSON, and shows the outcome.
//
// On it:     data-body (JSON to start from), data-confirm (a question), data-done (a toast),
//            data-then (where to go), data-changes (send only what was changed), data-stays (no reset),
//            data-version (of the settings that it shows; a save is refused if they have changed since).
// On fields: name[] (a list), data-number (with a factor, if any), data-empty ("omit" or "null").

import { STATUS_STALE, UserError, call } from "./api.js";
import { $, confirmed, download, on, runAction, toast } from "./page.js";
import { refresh } from "./refresh.js";

const responseHandlers = new Map([
  ["POST /api/exports", download],
  ["POST /api/notifications/test", showTestResults],
]);

// What each form showed when the user began to type. A refresh moves `data-version` on, but not this.
const editedFrom = new WeakMap();

export const onResponse = (api, handle) => responseHandlers.set(api, handle);

export function read(form) {
  const body = {};
  for (const field of form.elements) {
    if (!field.name || (form.hasAttribute("data-changes") && !isChanged(field))) continue;
    if (field.name.endsWith("[]")) {
      const list = (body[field.name.slice(0, -2)] ??= []);
      if (field.type !== "checkbox" || field.checked) list.push(valueOf(field));
    } else if (field.value || field.dataset.empty !== "omit") {
      body[field.name] = field.type === "checkbox" ? field.checked : valueOf(field);
    }
  }
  return body;
}

function valueOf({ value, dataset }) {
  if (!value && dataset.empty === "null") return null;
  return "number" in dataset ? value * (dataset.number || 1) : value;
}

function isChanged(field) {
  if (field.type === "checkbox") return field.checked !== field.defaultChecked;
  return field.options ? !field.selectedOptions[0].defaultSelected : field.value !== field.defaultValue;
}

async function submit(element, button) {
  const { api, body, confirm, done, then } = element.dataset;
  if (confirm && !(await confirmed(confirm, button.textContent.trim() || "Remove"))) return;
  await runAction(button, async () => {
    const isForm = element instanceof HTMLFormElement;
    const values = isForm || body ? { ...JSON.parse(body ?? "{}"), ...(isForm && read(element)) } : undefined;
    const shown = editedFrom.get(element) ?? storedIn(element);
    const response = await call(...api.split(" "), values, undefined, shown.version).catch(async (error) => {
      throw error.status === STATUS_STALE ? await refreshAfterConflict(element, shown, error) : error;
    });
    editedFrom.delete(element);
    if (then) return location.assign(then);
    responseHandlers.get(api)?.(response);
    if (done) toast(done);
    await refresh();
    if (isForm && !element.hasAttribute("data-stays")) element.reset();
  });
}

// The version of a form or button, and the stored value of each field, in words.
function storedIn(element) {
  const fields = [...(element.elements ?? [])].filter((field) => field.name);
  return { version: element.dataset.version, values: fields.map((field) => `${labelOf(field)}: ${storedValue(field)}`) };
}

function labelOf(field) {
  const texts = [...(field.labels?.[0]?.childNodes ?? [])].filter((node) => node.nodeType === Node.TEXT_NODE);
  return texts.map((node) => node.data).join("").trim() || field.getAttribute("aria-label");
}

function storedValue(field) {
  if (field.type === "checkbox") return field.defaultChecked ? "on" : "off";
  if (field.options) return ([...field.options].find((each) => each.defaultSelected) ?? field.options[0])?.text;
  return field.defaultValue || "none";
}

// Brings the page up to date, which keeps what was typed, and returns an error that says what changed.
async function refreshAfterConflict(element, shown, error) {
  await refresh();
  if (!(element instanceof HTMLFormElement)) return new UserError(`${error.message} Check it, then try again`);
  const now = storedIn(element);
  editedFrom.set(element, now);
  const changed = now.values.filter((value) => !shown.values.includes(value));
  const stored = changed.length ? ` Stored now: ${changed.join("; ")}.` : "";
  return new UserError(`${error.message}${stored} What you entered is still here. Check it, then save again`);
}

function showTestResults({ results }) {
  for (const { ok, error } of results) toast(ok ? "The test was sent." : `The test failed: ${error}`, ok ? "" : "bad");
}

on("submit", "form[data-api]", (form, event) => {
  event.preventDefault();
  submit(form, event.submitter ?? $("button", form));
});
on("input", "form[data-version]", (form) => editedFrom.has(form) || editedFrom.set(form, storedIn(form)));
on("click", "button[data-api]", (button) => submit(button, button));
on("click", "[data-opens]", (button) => $(`#${button.dataset.opens}`).showModal());
on("submit", "form[data-slow]", (form) => $("button", form).setAttribute("aria-busy", "true"));
addEventListener("pageshow", () => $("form[data-slow] [aria-busy]")?.removeAttribute("aria-busy"));
on("focusin", "input[readonly]", (field) => field.select());

// Typing in a list or a date changes it at every key. So those submit only on Enter, or when they lose the focus.
let typedIn = null;
let isSubmitPending = false;
on("pointerdown", "form[data-instant]", () => (typedIn = null));
on("keydown", "form[data-instant] :is(select, [type=date])", (field, { key }) => {
  typedIn = key === "Enter" ? null : field;
  if (key === "Enter" && isSubmitPending) field.form.requestSubmit();
});
on("change", "form[data-instant]", (form, { target }) => {
  if (target === typedIn) isSubmitPending = true;
  else if (target.type !== "search") form.requestSubmit();
});
on("focusout", "form[data-instant]", (form, { relatedTarget }) => {
  if (isSubmitPending && !form.contains(relatedTarget) && !relatedTarget?.href) form.requestSubmit();
});
// After Back, a browser may show the page as it was left, with a choice that belongs to the next page.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) $("form[data-instant]")?.reset();
});
