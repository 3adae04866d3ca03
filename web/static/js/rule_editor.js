// The rule editor. The summary, the trial and Save all read the fields as they are at that moment.

import { STATUS_STALE, UserError, call, send } from "./api.js";
import { FieldRows } from "./fields.js";
import { FilterForm } from "./filter_form.js";
import { $, make, runAction } from "./page.js";

const SUMMARY_DELAY_MS = 250;
const CHECK_EVERY_MINUTES = 2;
const RULE_KINDS = ["sighting", "absence", "camera", "mute"];
const KINDS_WITH_TRIAL = ["sighting", "absence", "mute"];
// The optional rows that a kind cannot do without.
const ALWAYS_SHOWN = { check: ["condition"], camera: ["dwell_s"], mute: ["expires"] };

function edit(editor) {
  const [filter, delivery] = [new FilterForm($("[data-filter]")), new FieldRows($("#delivery"))];
  const fields = JSON.parse(editor.dataset.fields);
  const replacing = JSON.parse(editor.dataset.replacing ?? "null");
  const runs = $("[data-key=is_daily]");
  const sentence = $("#sentence input");
  const kind = () => editor.elements.kind.value;
  // A kind with no hours has its days beside its time, and not in the filter.
  const daysAreInFilter = () => fields[kind()].includes("hours");
  let [summaryRequest, trialRequest, timer] = [];

  function showKind() {
    const isAllowed = (key) => fields[kind()].includes(key);
    filter.allow(isAllowed, ALWAYS_SHOWN[kind()]);
    const [isCheck, isDaily] = [kind() === "check", JSON.parse(runs.value)];
    const timing = { weekdays: !daysAreInFilter(), is_daily: isCheck, ...(isCheck && { at: isDaily, every_s: !isDaily }) };
    delivery.allow((key) => timing[key] ?? isAllowed(key), ALWAYS_SHOWN[kind()]);
    $("#kind-help").textContent = $("[name=kind]:checked").dataset.help;
    $("#mute-help").hidden = kind() !== "mute";
    $("#try").hidden = !KINDS_WITH_TRIAL.includes(kind());
    $("#save").textContent = RULE_KINDS.includes(kind()) ? "Save rule" : "Save schedule";
  }

  function fill({ question, weekdays, ...form }) {
    const is_daily = kind() === "check" && !form.every_s;
    runs.value = is_daily;
    showKind();
    filter.fill({ condition: question, ...form, weekdays: daysAreInFilter() ? weekdays : [] });
    delivery.fill({ ...form, is_daily, weekdays: daysAreInFilter() ? [] : weekdays });
  }

  function readForm() {
    const { condition, is_daily, ...values } = { ...filter.read(), ...delivery.read() };
    if (RULE_KINDS.includes(kind())) return { rule: { ...values, condition, trigger: kind() } };
    if (kind() === "check" && !is_daily && !values.every_s) throw new UserError("Say how often to check");
    return { schedule: { ...values, question: condition, job: kind() } };
  }

  const isUnread = () => Boolean(sentence?.value.trim()) && sentence.value.trim() !== sentence.defaultValue.trim();
  const readBody = () => ({ ...readForm(), text: editor.dataset.title });

  function readCheckedBody() {
    if (isUnread()) throw new UserError("You changed the sentence. Press Check to read it again, or undo the change");
    return readBody();
  }

  // The server's templates have escaped the summary and the trial.
  async function showSummary() {
    summaryRequest?.abort();
    const { signal } = (summaryRequest = new AbortController());
    try {
      $("#summary").innerHTML = await (await send("POST", "/rules/summary", { ...readBody(), replacing }, signal)).text();
    } catch (error) {
      if (!signal.aborted) $("#summary").replaceChildren(make("p", { className: "note warn", textContent: error.message }));
    }
  }

  const showTrial = () =>
    runAction($("#try"), async () => {
      const { signal } = (trialRequest = new AbortController());
      $("#trial").innerHTML = await (await send("POST", "/rules/trial", { ...readCheckedBody(), replacing }, signal)).text();
    });

  function onChange() {
    trialRequest?.abort();
    $("#trial").replaceChildren();
    $(".problem", editor).textContent = "";
    clearTimeout(timer);
    timer = setTimeout(showSummary, SUMMARY_DELAY_MS);
  }

  async function save() {
    const [method, url] = editor.dataset.save.split(" ");
    const saved = await call(method, url, readCheckedBody(), undefined, editor.dataset.storedVersion).catch((error) => {
      throw error.status === STATUS_STALE ? new UserError(`${error.message} Reload the page to see it as it is now`) : error;
    });
    if (saved.duplicate) throw new UserError(`Nothing was added, because this already exists as “${saved.text}”`);
    location.assign(`/rules#${saved.rule ? "rule" : "schedule"}-${saved.id}`);
  }

  editor.addEventListener("input", ({ target }) => {
    if (target.name === "kind" || target === runs) {
      if (kind() === "check") $("[data-key=every_s] input").value ||= CHECK_EVERY_MINUTES;
      showKind();
    }
    onChange();
  });
  // Adding or removing a row is a change with no input.
  editor.addEventListener("change", ({ target }) => target.matches("input, select") || onChange());
  editor.addEventListener("submit", (event) => {
    event.preventDefault();
    runAction($("#save"), save);
  });
  $("#try").addEventListener("click", async () => {
    await showTrial();
    $("#trial h2")?.scrollIntoView({ block: "center" });
  });
  sentence?.form.addEventListener("input", () => ($("#unread").hidden = !isUnread()));
  sentence?.form.addEventListener("reset", () => {
    $("#unread").hidden = true;
    sentence.focus();
    $(".problem", editor).textContent = "";
  });

  const form = JSON.parse(editor.dataset.form);
  fill(form);
  editor.hidden = false;
  showSummary();
  // A look needs the model, which is slow, so that is tried only on request.
  if (sentence?.defaultValue && KINDS_WITH_TRIAL.includes(kind()) && !form.condition) showTrial();
}

if ($("#editor")) edit($("#editor"));
