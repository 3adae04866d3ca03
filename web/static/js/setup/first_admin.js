// Takes the set-up code from the link, or from a link that was pasted.

import { $ } from "../page.js";

const field = $("#code input");

function fromAddress() {
  field.value = location.hash.slice(1);
  $("#code").hidden = Boolean(field.value);
}

field.addEventListener("change", () => (field.value = field.value.trim().split("#").at(-1)));
addEventListener("hashchange", fromAddress);
fromAddress();
