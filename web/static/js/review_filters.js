// The "More filters" dialog of Review. The filter is kept in the URL, so Back, reload and sharing all work.

import { call } from "./api.js";
import { FilterForm } from "./filter_form.js";
import { $, on, runAction } from "./page.js";

const NEEDS_A_MODEL = ["names", "except_names", "condition", "negate_condition"];

let form = null;

function open(keys) {
  if (!form) {
    document.body.append($("#more-filters-template").content);
    form = new FilterForm($("#more-filters [data-filter]"));
    form.allow((key) => !NEEDS_A_MODEL.includes(key));
  }
  form.fill(JSON.parse($("#filters").dataset.whole));
  $("#more-filters .problem").textContent = "";
  $("#more-filters").showModal();
  form.focus(keys);
}

async function apply() {
  const values = form.read();
  const query = new URLSearchParams(Object.keys(values).length ? { filter: JSON.stringify(values) } : {});
  // A filter that cannot be used is refused here, where it can still be corrected.
  if (!NEEDS_A_MODEL.some((key) => key in values)) await call("GET", `/api/events?limit=1&${query}`);
  const bar = new FormData($("#filters"));
  for (const name of ["q", "state", "protected"]) if (bar.get(name)) query.set(name, bar.get(name));
  $("#more-filters").close();
  location.assign(`${location.pathname}?${query}`);
}

on("click", "[data-more-filters]", (button) => open(JSON.parse(button.dataset.moreFilters)));
on("click", "#more-filters [data-cancels]", () => $("#more-filters").close());
on("submit", "#more-filters form", (element, event) => {
  event.preventDefault();
  runAction($(".primary", element), apply);
});
