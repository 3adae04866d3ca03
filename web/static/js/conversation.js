// The Ask page: keeps the conversation in the address, and asks again when a chip of the reading is changed.

import { ask, focusQuestion } from "./ask.js";
import { FieldRows } from "./fields.js";
import { FilterForm } from "./filter_form.js";
import { $, on, runAction } from "./page.js";
import { refresh } from "./refresh.js";

// The kinds of question that each field belongs to. Any other field belongs to all of them.
const INTENTS_OF = {
  versus: ["compare"],
  per: ["count", "how_long", "first", "last", "busiest", "average", "absent", "compare"],
  measure: ["count", "busiest", "average", "compare", "whether", "now"],
  pick: ["busiest", "how_long", "absent", "typical_time"],
  min_total: ["whether", "now"],
  limit: ["first", "last"],
  topic: ["health"],
  prompt: ["inspect", "now"],
};

const dialog = $("#reading");
const computation = new FieldRows($("#computation"));
const [selection, versus] = ["#selection", "#versus"].map((id) => new FilterForm($(`${id} [data-filter]`)));
const chosen = (key) => JSON.parse($(`[data-key=${key}]`, dialog).value);
const questionOf = (button) => JSON.parse(button.closest("[data-question]").dataset.question);
const fieldsOf = (button) => JSON.parse(button.closest("[data-fields]").dataset.fields);

const allowFor = (intent) => computation.allow((key) => INTENTS_OF[key]?.includes(intent) ?? true);
const showVersus = () => ($("#versus").hidden = chosen("intent") !== "compare" || chosen("versus") !== "other");

function open(question, keys) {
  const other = typeof question.versus === "object" && question.versus;
  allowFor(question.intent);
  computation.fill({ ...question, versus: other ? "other" : question.versus });
  selection.fill(question);
  versus.fill(other || question);
  showVersus();
  $(".problem", dialog).textContent = "";
  dialog.showModal();
  if (!computation.focus(keys)) selection.focus(keys);
}

function read() {
  const question = { ...selection.read(), ...computation.read() };
  return question.versus === "other" ? { ...question, versus: versus.read() } : question;
}

on("click", "[data-changes-part]", (button) => open(questionOf(button), fieldsOf(button)));
on("click", "[data-removes-part]", (button) => {
  const question = questionOf(button);
  for (const key of fieldsOf(button)) delete question[key];
  ask({ question }, `Without “${button.parentElement.textContent.trim()}”`);
  focusQuestion();
});
on("change", "#computation [data-key=intent]", () => allowFor(chosen("intent")));
on("change", "#computation", showVersus);
on("click", "#cancel-reading", () => dialog.close());
on("submit", "#reading form", (form, event) => {
  event.preventDefault();
  runAction($(".primary", form), async () => {
    const question = read();
    dialog.close();
    ask({ question }, "With the changed reading");
    focusQuestion();
  });
});

$("#question").addEventListener("answered", refresh);
history.replaceState(null, "", `/ask?${new URLSearchParams({ c: $("#question").dataset.conversation })}${location.hash}`);
// After Back or a reload, the browser restores the place itself.
if (!location.hash && performance.getEntriesByType("navigation")[0]?.type === "navigate") $(".turn:last-child")?.scrollIntoView();
