// Shows a new token, this once.

import { onResponse } from "../forms.js";
import { $ } from "../page.js";

const dialog = $("#token");

onResponse("POST /api/tokens", ({ token }) => {
  $("input", dialog).value = token;
  dialog.showModal();
});
dialog.onclose = () => $("form", dialog).reset();
