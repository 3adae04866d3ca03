// Edits a camera's zones, lines and masks: by pointer on its picture, or by typing their points.

import { STATUS_STALE, UserError, send } from "../api.js";
import { $, on, runAction, toast } from "../page.js";
import { refresh } from "../refresh.js";
import { outline } from "./outline.js";

const KINDS = { zones: "Zone", lines: "Line", ignore: "Ignored area", privacy: "Privacy mask" };
const HINTS = {
  zones: "Rules and questions can name a zone. Click its corners in order, then the first one again.",
  lines: "Crossings are counted, and the arrow points in. Click its two ends.",
  ignore: "Nothing that stands here is tracked. Click its corners in order, then the first one again.",
  privacy: "It is blacked out of every picture. Click its corners in order, then the first one again.",
};
const MAX_CORNERS = 64;

const editor = $("#editor");
const [board, image, form] = [$("svg", editor), $("img", editor), $("form", editor)];
const shapes = [];
let drawing = null;
let dragged = null;
let base = { shapes: [], version: null }; // The stored drawing that the edits started from.

function add(kind, name, points) {
  const row = $("template", editor).content.firstElementChild.cloneNode(true);
  const shape = { kind, points, row, name: $("[name=name]", row), typed: $("[name=points]", row) };
  $("span", row).textContent = KINDS[kind];
  shape.name.value = name;
  shape.name.oninput = draw;
  shape.typed.onchange = () => readTyped(shape);
  Object.assign($("[name=flip]", row), { hidden: kind !== "lines", onclick: () => (shape.points.reverse(), draw()) });
  $("[name=remove]", row).onclick = () => (remove(shape), finish());
  $("#shapes").append(row);
  shapes.push(shape);
  return shape;
}

function remove(shape) {
  shapes.splice(shapes.indexOf(shape), 1);
  shape.row.remove();
}

// Equal for two shapes only if they have the same kind, name and points.
const asText = (kind, name, points) => JSON.stringify([kind, name.trim(), points]);
const textOf = ({ kind, name, points }) => asText(kind, name.value, points);
const isUnsaved = () => String(shapes.map(textOf).sort()) !== String([...base.shapes].sort());

function unusedName(kind, name) {
  const isTaken = (text) => shapes.some((each) => each.kind === kind && each.name.value.toLowerCase() === text.toLowerCase());
  let [unused, number] = [name, 1];
  while (isTaken(unused)) unused = `${name} (${++number})`;
  return unused;
}

// Applies to the editor whatever was changed in the stored drawing since `base`, and keeps the user's edits.
// Returns the changes in words.
function mergeStored() {
  const { layout, version } = $("#stored-layout").dataset;
  const stored = Object.entries(JSON.parse(layout)).flatMap(([kind, list]) =>
    list.map(({ name, corners, start, end }) => asText(kind, name, corners ?? [start, end])),
  );
  const changes = new Map();
  for (const shape of shapes.filter((each) => base.shapes.includes(textOf(each)) && !stored.includes(textOf(each)))) {
    remove(shape);
    changes.set(`${KINDS[shape.kind]} “${shape.name.value}”`, "removed");
  }
  for (const text of stored.filter((each) => !base.shapes.includes(each) && !shapes.map(textOf).includes(each))) {
    const [kind, name, points] = JSON.parse(text);
    const sameName = shapes.find((each) => each.kind === kind && each.name.value === name);
    if (sameName && !stored.includes(textOf(sameName))) sameName.name.value = unusedName(kind, name);
    add(kind, name, points);
    const title = `${KINDS[kind]} “${name}”`;
    changes.set(title, changes.has(title) ? "changed" : "added");
  }
  base = { shapes: stored, version };
  draw();
  return [...changes].map(([title, change]) => `${title} was ${change}.`);
}

function readTyped(shape) {
  const numbers = shape.typed.value.split(/[\s,;%]+/).filter(Boolean).map(Number);
  const isValid = numbers.length % 2 === 0 && numbers.every((each) => each >= 0 && each <= 100);
  shape.typed.setCustomValidity(isValid ? "" : "Give pairs from 0 to 100, as in 10,20 80,20 80,90");
  if (!isValid) return shape.typed.reportValidity();
  shape.points = numbers.flatMap((x, at) => (at % 2 ? [] : [[x / 100, numbers[at + 1] / 100]]));
  finish();
}

function finish() {
  drawing = null;
  draw();
}

function draw() {
  board.replaceChildren(...shapes.map((shape) => outline(shape, board.getBoundingClientRect(), shape === drawing)));
  board.classList.toggle("drawing", Boolean(drawing));
  for (const { typed, points } of shapes) {
    if (typed.validity.customError) continue;
    typed.value = points.map((point) => point.map((part) => Math.round(part * 1000) / 10).join(",")).join(" ");
  }
  const hint = drawing ? HINTS[drawing.kind] : shapes.length ? "Drag a corner to move it." : "Nothing is drawn yet.";
  if ($("#hint").textContent !== hint) $("#hint").textContent = hint;
}

function pointOf({ clientX, clientY }) {
  const { left, top, width, height } = board.getBoundingClientRect();
  const clamp = (fraction) => Math.round(Math.max(0, Math.min(1, fraction)) * 1000) / 1000;
  return [clamp((clientX - left) / width), clamp((clientY - top) / height)];
}

function asLayout() {
  const layout = { zones: [], lines: [], ignore: [], privacy: [] };
  for (const { kind, name, points } of shapes) {
    layout[kind].push({ name: name.value, ...(kind === "lines" ? { start: points[0], end: points[1] } : { corners: points }) });
  }
  return layout;
}

async function save() {
  const unfinished = shapes.find(({ kind, points }) => (kind === "lines" ? points.length !== 2 : points.length < 3));
  if (unfinished) throw new UserError(`${unfinished.name.value} needs ${unfinished.kind === "lines" ? "two ends" : "three corners or more"}`);
  finish();
  const sent = shapes.map(textOf);
  const response = await send("PUT", `${editor.dataset.apiPath}/layout`, asLayout(), undefined, base.version).catch(async (error) => {
    if (error.status !== STATUS_STALE) throw error;
    await refresh();
    throw new UserError([error.message, ...mergeStored(), "The drawing now has those changes and yours. Check it, then save again"].join(" "));
  });
  base = { shapes: sent, version: response.headers.get("ETag").replace(/^W\/|"/g, "") };
  toast("Saved. It applies from now on.");
}

// Loads the live image. While there is none, it shows the camera's last event and keeps trying.
async function loadImage() {
  const jpeg = await send("GET", `${editor.dataset.apiPath}/picture`).then((response) => response.blob(), () => null);
  const source = jpeg?.size ? URL.createObjectURL(jpeg) : editor.dataset.fallback;
  if (source && source !== image.getAttribute("src")) Object.assign(image, { src: source, hidden: false });
  if (!jpeg?.size) setTimeout(loadImage, 2000);
}

board.onpointerdown = (press) => {
  const { corner } = press.target;
  if (!drawing) {
    dragged = corner;
    if (corner) board.setPointerCapture(press.pointerId);
  } else if (corner?.shape !== drawing) {
    drawing.points.push(pointOf(press));
    if (drawing.points.length === (drawing.kind === "lines" ? 2 : MAX_CORNERS)) drawing = null;
    draw();
  } else if (drawing.points.length > 2) finish();
};
board.onpointermove = (move) => {
  if (!dragged) return;
  dragged.shape.points[dragged.index] = pointOf(move);
  draw();
};
board.onpointerup = board.onpointercancel = () => (dragged = null);

on("click", "[data-draw]", ({ dataset: { draw: kind } }) => {
  let number = 1;
  while (shapes.some((shape) => shape.name.value === `${KINDS[kind]} ${number}`)) number++;
  drawing = add(kind, `${KINDS[kind]} ${number}`, []);
  draw();
  board.scrollIntoView({ block: "nearest" });
});
form.onsubmit = (event) => {
  event.preventDefault();
  runAction(event.submitter, save);
};
addEventListener("beforeunload", (leaving) => isUnsaved() && leaving.preventDefault());

mergeStored();
new ResizeObserver(draw).observe(board);
loadImage();
