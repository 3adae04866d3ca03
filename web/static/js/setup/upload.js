// Sends videos, and folders of them, that are dropped or chosen, one after another.

import { UNREACHABLE, UserError, call, csrfHeader, sleep } from "../api.js";
import { $, formatCount, make, runAction, toast } from "../page.js";
import { refresh } from "../refresh.js";

const MAX_BYTES = 16e9;
const SAMPLED_SIBLINGS = 12;
const MAX_WAITING = 10;
const WAIT_MS = 1000;
// What cameras and computers keep beside the videos in a folder.
const NOT_VIDEO = /(^|\/)[.$@]|\.(jpe?g|png|gif|bmp|thm|lrv|txt|log|json|xml|ini|cfg|conf|idx|db|srt|wav|mp3|tmp)$/i;

const place = $("#sending");
const [zone, chooser, progress] = [$(".drop", place), $("[type=file]", place), $("progress", place)];
let queue = Promise.resolve();

const field = (name) => $(`[name=${name}]`, place);

// Uses XMLHttpRequest, since fetch reports no upload progress.
function upload({ file, path }, choices, siblings) {
  if (file.size > MAX_BYTES) throw new UserError(`${file.name} is over the limit of 16 GB`);
  const query = new URLSearchParams([["name", path], ...choices, ...siblings.map((each) => ["sibling", each.path])]);
  if (file.lastModified > 1e11) query.set("modified", new Date(file.lastModified).toISOString());
  return new Promise((done, fail) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    request.open("POST", `/api/uploads?${query}`);
    request.setRequestHeader(...csrfHeader());
    request.upload.onprogress = ({ loaded, total }) => (progress.value = loaded / (total || 1));
    request.onloadend = () => (request.status === 202 ? done() : fail(new UserError(request.response?.error ?? UNREACHABLE)));
    request.send(file);
  });
}

// The other files' names show the server how dates are written, and whether two cameras share a name.
function siblingFinder(videos) {
  const sample = videos.filter((_, index) => index % Math.ceil(videos.length / SAMPLED_SIBLINGS) === 0);
  const byName = new Map();
  for (const video of videos) byName.set(video.file.name, [...(byName.get(video.file.name) ?? []), video].slice(0, 3));
  return (index) => [...sample, ...videos.slice(Math.max(index - 2, 0), index + 3), ...byName.get(videos[index].file.name)];
}

// The server keeps only so many videos waiting, and a card may hold thousands.
async function waitForSlot() {
  const countWaiting = async () => (await call("GET", "/api/uploads")).uploads.filter((each) => each.state === "waiting").length;
  while ((await countWaiting()) >= MAX_WAITING) await sleep(WAIT_MS);
}

// `found` is a list of files with their paths, or a promise of one.
function enqueue(found) {
  const choices = ["camera", "date_order", "start"].map((name) => [name, field(name).value.trim()]).filter(([, value]) => value);
  const sendAll = async () => {
    const videos = (await found).filter(({ path }) => !(path.includes("/") && NOT_VIDEO.test(path)));
    if (!videos.length) throw new UserError("that folder holds no videos");
    if (videos.length > 1 && choices.some(([name]) => name === "start")) throw new UserError("a start time is for one video only");
    videos.sort((one, other) => one.path.localeCompare(other.path));
    const siblingsOf = siblingFinder(videos);
    for (const [index, video] of videos.entries()) {
      Object.assign(progress, { hidden: false, value: 0 });
      if (index >= MAX_WAITING) await waitForSlot();
      await upload(video, choices, videos.length > 1 ? siblingsOf(index) : []);
      await refresh();
    }
    field("start").value = "";
    toast(`${videos.length > 1 ? `${formatCount(videos.length, "video")} have` : `${videos[0].file.name} has`} arrived, and will be analysed.`);
  };
  queue = queue.then(() => runAction(zone, sendAll, place)).then(() => (progress.hidden = true));
}

const withPaths = (files) => [...files].map((file) => ({ file, path: file.webkitRelativePath || file.name }));

async function filesUnder(entry) {
  if (entry.isFile) return [{ file: await new Promise(entry.file.bind(entry)), path: entry.fullPath.slice(1) }];
  const [reader, found] = [entry.createReader(), []];
  const readSome = () => new Promise(reader.readEntries.bind(reader));
  for (let some = await readSome(); some.length; some = await readSome()) {
    for (const inner of some) found.push(await filesUnder(inner));
  }
  return found.flat();
}

function dropped(transfer) {
  const entries = [...transfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  return entries.some((entry) => entry.isDirectory) ? Promise.all(entries.map(filesUnder)).then((all) => all.flat()) : withPaths(transfer.files);
}

chooser.onchange = () => {
  if (chooser.files.length) enqueue(withPaths(chooser.files));
  chooser.value = "";
};
$("#choose-folder", place).onclick = () => {
  make("input", { type: "file", webkitdirectory: true, onchange: ({ target }) => enqueue(withPaths(target.files)) }).click();
};
// A drop is accepted anywhere on the page, or the browser would leave the page to open the file.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (drag) => {
    if (!drag.dataTransfer.types.includes("Files")) return;
    drag.preventDefault();
    zone.classList.toggle("over", type === "dragover");
    if (type === "drop") enqueue(dropped(drag.dataTransfer));
  });
}
addEventListener("beforeunload", (leaving) => progress.hidden || leaving.preventDefault());
