// Shows the QR code that pairs a phone.

import { onAnswer } from "../forms.js";
import { $ } from "../page.js";

const QUIET = 4;
const SCALE = 8;

onAnswer("POST /api/cameras/pair", ({ url, qr_rows: rows, warning }) => {
  const [dialog, canvas] = [$("#pairing"), $("#pairing canvas")];
  canvas.width = canvas.height = (rows.length + 2 * QUIET) * SCALE;
  const pen = canvas.getContext("2d");
  pen.fillStyle = "#fff";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.fillStyle = "#000";
  pen.scale(SCALE, SCALE);
  rows.forEach((row, y) => [...row].forEach((cell, x) => cell === "1" && pen.fillRect(x + QUIET, y + QUIET, 1, 1)));
  $("input", dialog).value = url;
  Object.assign($(".note", dialog), { textContent: warning, hidden: !warning });
  dialog.showModal();
});
