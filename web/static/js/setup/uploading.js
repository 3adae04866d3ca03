// Sends videos that are dropped or chosen, one after another.

import { Refusal, UNREACHABLE, csrfHeader } from "../api.js";
import { $, attempt, toast } from "../page.js";
import { refresh } from "../refresh.js";

const MOST_BYTES = 16e9;

const place = $("#sending");
const [zone, chooser, progress] = [$(".drop", place), $("[type=file]", place), $("progress", place)];
let queue = Promise.resolve();

// By XMLHttpRequest, since fetch cannot tell how much has gone.
function upload(file) {
  if (file.size > MOST_BYTES) throw new Refusal(`${file.name} is over the limit of 16 GB`);
  const query = new URLSearchParams({ name: file.name });
  const camera = $("[name=camera]", place).value.trim();
  if (camera) query.set("camera", camera);
  if (file.lastModified > 1e11) query.set("modified", new Date(file.lastModified).toISOString());
  return new Promise((done, fail) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    request.open("POST", `/api/uploads?${query}`);
    request.setRequestHeader(...csrfHeader());
    request.upload.onprogress = ({ loaded, total }) => (progress.value = loaded / (total || 1));
    request.onloadend = () => (request.status === 202 ? done() : fail(new Refusal(request.response?.error ?? UNREACHABLE)));
    request.send(file);
  });
}

function take(files) {
  const sendAll = async () => {
    for (const file of files) {
      Object.assign(progress, { hidden: false, value: 0 });
      await upload(file);
      toast(`${file.name} has arrived, and will be analysed.`);
      await refresh();
    }
  };
  queue = queue.then(() => attempt(zone, sendAll, place)).then(() => (progress.hidden = true));
}

chooser.onchange = () => {
  take([...chooser.files]);
  chooser.value = "";
};
// Anywhere on the page, or a near miss would open the file in place of it.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (drag) => {
    if (!drag.dataTransfer.types.includes("Files")) return;
    drag.preventDefault();
    zone.classList.toggle("over", type === "dragover");
    if (type === "drop") take([...drag.dataTransfer.files]);
  });
}
addEventListener("beforeunload", (leaving) => progress.hidden || leaving.preventDefault());
