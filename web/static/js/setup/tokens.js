// Shows a new token, this once.

import { onAnswer } from "../forms.js";
import { $ } from "../page.js";

const dialog = $("#token");

onAnswer("POST /api/tokens", ({ token }) => {
  $("input", dialog).value = token;
  dialog.showModal();
});
dialog.onclose = () => $("form", dialog).reset();
