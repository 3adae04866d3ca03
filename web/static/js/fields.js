// Reads and fills the controls of templates/parts/fields.html as the values of a JSON object.

import { UserError } from "./api.js";
import { $, $$, make, on } from "./page.js";

const inSiteZone = new Intl.DateTimeFormat("sv-SE", {
  timeZone: document.body.dataset.zone,
  dateStyle: "short",
  timeStyle: "medium",
});
const toWallClock = (ms) => inSiteZone.format(ms).replace(" ", "T");

function fromWallClock(text) {
  const asUtc = Date.parse(`${text}Z`);
  const corrected = (ms) => ms + asUtc - Date.parse(`${toWallClock(ms)}Z`);
  // The offset can differ between the first guess and the moment itself, on the day that the clocks change.
  return new Date(corrected(corrected(asUtc))).toISOString();
}

const labelOf = (input) => input.getAttribute("aria-label");
const emptyOf = (control) => JSON.parse(control.dataset.empty);
const boxes = (control) => $$("[type=checkbox]", control);
const ticked = (control) => boxes(control).filter((box) => box.checked);
const entries = (control) => [...$(".entries", control).children];
export const isSame = (first, second) => JSON.stringify(first) === JSON.stringify(second);

// A browser gives a half-typed number or date as "", which must not be taken for an empty field.
function typedIn(input) {
  const { badInput, rangeOverflow, rangeUnderflow } = input.validity;
  if (badInput || rangeOverflow || rangeUnderflow) throw new UserError(`${labelOf(input)}: ${input.validationMessage}`);
  return input.value;
}

function readClock(input) {
  if (!input.value) throw new UserError(`${labelOf(input)}: enter a time`);
  return input.value.length === 5 ? `${input.value}:00` : input.value;
}

const fillClock = (input, at) => (input.value = at.slice(0, at.slice(6, 8) === "00" ? 5 : 8));

function fillSet(control, values) {
  for (const pill of $$(".pill.missing", control)) pill.remove();
  const wanted = values.map((value) => JSON.stringify(value));
  const known = boxes(control).map((box) => JSON.stringify(JSON.parse(box.value)));
  boxes(control).forEach((box, index) => (box.checked = wanted.includes(known[index])));
  for (const value of wanted.filter((each) => !known.includes(each))) {
    const pill = make("label", { className: "pill missing" });
    const textContent = `${JSON.parse(value)} (${control.dataset.missing})`;
    pill.append(make("input", { type: "checkbox", value, checked: true }), make("bdi", { textContent }));
    $(".pills", control).append(pill);
  }
}

function addEntry(control, values = {}) {
  const entry = $("template", control).content.firstElementChild.cloneNode(true);
  $(".entries", control).append(entry);
  fillControls(entry, values);
  return entry;
}

// For each `data-type`: its value when nothing is chosen, how to read and fill it, and what to update after a change.
const TYPES = {
  text: { empty: emptyOf, read: (input) => input.value.trim() || emptyOf(input), fill: (input, text) => (input.value = text) },
  flag: { empty: () => false, read: (box) => box.checked, fill: (box, isOn) => (box.checked = isOn) },
  clock: { empty: () => "08:00:00", read: readClock, fill: fillClock },
  number: {
    empty: emptyOf,
    read: (input) => (typedIn(input) ? Number(input.value) : emptyOf(input)),
    fill: (input, number) => (input.value = number === emptyOf(input) ? "" : number),
  },
  choice: {
    empty: (select) => JSON.parse(([...select.options].find((each) => each.defaultSelected) ?? select.options[0]).value),
    read: (select) => JSON.parse(select.value),
    fill(select, value) {
      const option = [...select.options].find((each) => isSame(JSON.parse(each.value), value));
      (option ?? select.appendChild(new Option(value, JSON.stringify(value)))).selected = true;
    },
  },
  moment: {
    empty: () => null,
    read: (input) => (typedIn(input) ? fromWallClock(input.value) : null),
    fill: (input, at) => (input.value = at ? toWallClock(Date.parse(at)).slice(0, 16) : ""),
  },
  duration: {
    empty: emptyOf,
    read(control) {
      const amount = typedIn($("input", control));
      return amount ? amount * $("select", control).value : emptyOf(control);
    },
    fill(control, seconds) {
      const select = $("select", control);
      const units = [...select.options].map((option) => Number(option.value));
      select.value = seconds ? (units.findLast((unit) => seconds % unit === 0) ?? 1) : 60;
      $("input", control).value = seconds === emptyOf(control) ? "" : seconds / select.value;
    },
  },
  set: {
    empty: () => [],
    read: (control) => ticked(control).map((box) => JSON.parse(box.value)),
    fill: fillSet,
    update(control) {
      const names = ticked(control).map((box) => box.parentElement.textContent);
      $("summary", control).textContent = names.join(", ") || control.dataset.nothing;
    },
  },
  days: {
    empty: () => [],
    read(control) {
      const days = ticked(control).map((box) => Number(box.value));
      if (!days.length) throw new UserError("Choose at least one day");
      return days.length === 7 ? [] : days;
    },
    fill: (control, days) => boxes(control).forEach((box, day) => (box.checked = !days.length || days.includes(day))),
  },
  hours: {
    empty: () => null,
    read(control) {
      const readEnd = ([select, input]) => (select.value === "clock" ? readClock(input) : select.value);
      return $("select", control).value ? [...control.children].map((end) => readEnd(end.children)) : null;
    },
    fill(control, hours) {
      $("select", control).value = "";
      hours?.forEach((at, index) => {
        const [select, input] = control.children[index].children;
        select.value = at.startsWith("sun") ? at : "clock";
        if (select.value === "clock") fillClock(input, at);
      });
    },
    update(control) {
      const [start, end] = $$("select", control);
      end.parentElement.hidden = !start.value;
      for (const select of [start, end]) select.nextElementSibling.hidden = select.value !== "clock";
      control.toggleAttribute("data-uses-sun", Boolean(start.value) && (start.value !== "clock" || end.value !== "clock"));
    },
  },
  list: {
    empty: () => [],
    read: (control) => entries(control).map((entry) => readControls(controlsOf(entry))),
    fill(control, items) {
      $(".entries", control).replaceChildren();
      for (const item of items.length || control.closest("[data-optional]") ? items : [{}]) addEntry(control, item);
    },
    update: (control) => ($("[data-adds-entry]", control).hidden = entries(control).length >= control.dataset.most),
  },
};

const typeOf = (control) => TYPES[control.dataset.type];
const update = (control) => typeOf(control).update?.(control);

// The controls of one object, without those of the objects in its lists.
function controlsOf(root) {
  const owner = root.closest("[data-type]");
  return $$("[data-type]", root).filter((control) => control.parentElement.closest("[data-type]") === owner);
}

// What each control was given, and what it then showed. Until that changes, it gives back exactly what it was
// given, so saving never rounds a time or reorders a list that the user did not touch.
const filled = new WeakMap();

function fillControl(control, value = typeOf(control).empty(control)) {
  typeOf(control).fill(control, value);
  update(control);
  filled.set(control, { value, shown: typeOf(control).read(control) });
}

function readControl(control) {
  const [shown, given] = [typeOf(control).read(control), filled.get(control)];
  return given && isSame(shown, given.shown) ? given.value : shown;
}

const fillControls = (root, values) => controlsOf(root).forEach((control) => fillControl(control, values[control.dataset.key]));
const readControls = (controls) => Object.fromEntries(controls.map((control) => [control.dataset.key, readControl(control)]));
const isEmpty = (control, value) => value === undefined || isSame(value, typeOf(control).empty(control));
const hasInput = (row) => $$("input:not([type=checkbox], [type=time])", row).some((input) => input.value);
const changed = (element) => element.dispatchEvent(new Event("change", { bubbles: true }));
const focusIn = (element) => $("summary, input, select", element).focus();

// A `.conditions` element: rows of controls, some of which show only once they have a value or are added.
export class FieldRows {
  constructor(root) {
    this.root = root;
    this.rows = $$(":scope > .condition", root);
    this.menu = $(":scope > [data-adds-row]", root);
    this.isAllowed = () => true;
    this.alwaysShown = [];
    this.shown = new Set();
    root.addEventListener("click", ({ target }) => {
      if (target.closest("[data-removes-row]")) this.#remove(target.closest(".condition"));
    });
    if (this.menu) this.#watchMenu();
  }

  // Offers only the rows that have a key which passes the test. The others keep their values, but are not read.
  // The rows of `alwaysShown` are shown though they are optional.
  allow(isAllowed, alwaysShown = []) {
    this.isAllowed = isAllowed;
    this.alwaysShown = alwaysShown;
    this.#arrange();
  }

  // A row with a value is shown even if it is not allowed, so that nothing is dropped unseen.
  fill(values) {
    fillControls(this.root, values);
    const hasValue = (control) => !isEmpty(control, values[control.dataset.key]);
    this.shown = new Set(this.rows.filter((row) => controlsOf(row).some(hasValue)));
    for (const picker of $$("details", this.root)) picker.open = false;
    this.#arrange(this.shown);
  }

  // Returns the values that are shown and not empty. It throws a `UserError` if one of them is incomplete.
  read() {
    const controls = this.rows.filter((row) => !row.hidden).flatMap(controlsOf);
    return readControls(controls.filter((control) => !isEmpty(control, readControl(control))));
  }

  // Moves the focus to the first of these keys whose row is shown, and returns whether there was one.
  focus(keys) {
    const control = controlsOf(this.root).find((each) => keys.includes(each.dataset.key) && !each.closest("[hidden]"));
    if (control) this.#add(control.closest(".condition"));
    return Boolean(control);
  }

  // Keys change a closed list at every step, so a row that is reached in that way is added only on Enter.
  #watchMenu() {
    let isStepping = false;
    const onKey = (press) => {
      isStepping = true;
      setTimeout(() => (isStepping = false));
      if (press.key !== "Enter" || !this.menu.value) return;
      press.preventDefault();
      this.#add(this.rows[this.menu.value]);
    };
    for (const type of ["keydown", "keypress"]) this.menu.addEventListener(type, onKey);
    this.menu.addEventListener("change", () => isStepping || !this.menu.value || this.#add(this.rows[this.menu.value]));
    this.menu.addEventListener("blur", () => (this.menu.value = ""));
  }

  #add(row) {
    this.shown.add(row);
    this.#arrange(new Set(this.rows.filter((each) => !each.hidden)));
    const [first] = controlsOf(row);
    if (first.dataset.type === "list" && !entries(first).length) addEntry(first);
    if (first.dataset.type === "set") first.open = true;
    focusIn(row);
    changed(this.root);
  }

  #remove(row) {
    fillControls(row, {});
    this.shown.delete(row);
    row.hidden = true;
    this.#arrange(new Set(this.rows.filter((each) => !each.hidden)));
    this.menu?.focus();
    changed(this.root);
  }

  #arrange(kept = new Set()) {
    const groups = new Map();
    this.rows.forEach((row, index) => {
      const keys = controlsOf(row).map((control) => control.dataset.key);
      const [isAllowed, { optional }] = [keys.some((key) => this.isAllowed(key)), row.dataset];
      const isFixed = optional === undefined || keys.some((key) => this.alwaysShown.includes(key));
      row.classList.toggle("fixed", isFixed && isAllowed);
      row.hidden = !kept.has(row) && !(isAllowed && (isFixed || this.shown.has(row) || hasInput(row)));
      if (!(row.hidden && isAllowed && optional)) return;
      if (!groups.has(optional)) groups.set(optional, make("optgroup", { label: optional }));
      groups.get(optional).append(new Option(labelOf(row), index));
    });
    if (!this.menu) return;
    this.menu.replaceChildren(this.menu.options[0], ...groups.values());
    this.menu.value = "";
    this.menu.hidden = !groups.size;
  }
}

on("change", "[data-type]", update);
on("click", "[data-adds-entry]", (button) => {
  focusIn(addEntry(button.parentElement));
  changed(button);
});
on("click", "[data-removes-entry]", (button) => {
  const control = button.closest("[data-type]");
  button.closest(".entry").remove();
  changed(control);
  $("[data-adds-entry]", control).focus();
});
