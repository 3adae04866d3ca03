// Shows the QR code that pairs a phone.

import { onResponse } from "../forms.js";
import { $ } from "../page.js";

const QUIET_ZONE = 4;
const SCALE = 8;

onResponse("POST /api/cameras/pair", ({ url, qr_rows: rows, warning }) => {
  const [dialog, canvas] = [$("#pairing"), $("#pairing canvas")];
  canvas.width = canvas.height = (rows.length + 2 * QUIET_ZONE) * SCALE;
  const context = canvas.getContext("2d");
  context.fillStyle = "#fff";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.fillStyle = "#000";
  context.scale(SCALE, SCALE);
  rows.forEach((row, y) => [...row].forEach((cell, x) => cell === "1" && context.fillRect(x + QUIET_ZONE, y + QUIET_ZONE, 1, 1)));
  $("input", dialog).value = url;
  Object.assign($(".note", dialog), { textContent: warning, hidden: !warning });
  dialog.showModal();
});
