// Edits a camera's zones, lines and masks: by pointer on its picture, or by typing their points.

import { Refusal, call, send } from "../api.js";
import { $, attempt, on, toast } from "../page.js";
import { outline } from "./outline.js";

const KINDS = { zones: "Zone", lines: "Line", ignore: "Ignored area", privacy: "Privacy mask" };
const HINTS = {
  zones: "Rules and questions can name a zone. Click its corners in order, then the first one again.",
  lines: "Crossings are counted, and the arrow points in. Click its two ends.",
  ignore: "Nothing that stands here is tracked. Click its corners in order, then the first one again.",
  privacy: "It is blacked out of every picture. Click its corners in order, then the first one again.",
};
const MOST_CORNERS = 64;

const editor = $("#editor");
const [board, picture, form] = [$("svg", editor), $("img", editor), $("form", editor)];
const shapes = [];
let drawing = null;
let dragged = null;
let saved = "";

function add(kind, name, points) {
  const row = $("template", editor).content.firstElementChild.cloneNode(true);
  const shape = { kind, points, row, name: $("[name=name]", row), typed: $("[name=points]", row) };
  $("span", row).textContent = KINDS[kind];
  shape.name.value = name;
  shape.name.oninput = draw;
  shape.typed.onchange = () => readTyped(shape);
  Object.assign($("[name=flip]", row), { hidden: kind !== "lines", onclick: () => (shape.points.reverse(), draw()) });
  $("[name=remove]", row).onclick = () => {
    shapes.splice(shapes.indexOf(shape), 1);
    row.remove();
    finish();
  };
  $("#shapes").append(row);
  shapes.push(shape);
  return shape;
}

function readTyped(shape) {
  const numbers = shape.typed.value.split(/[\s,;%]+/).filter(Boolean).map(Number);
  const isSound = numbers.length % 2 === 0 && numbers.every((each) => each >= 0 && each <= 100);
  shape.typed.setCustomValidity(isSound ? "" : "Give pairs from 0 to 100, as in 10,20 80,20 80,90");
  if (!isSound) return shape.typed.reportValidity();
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
  const within = (share) => Math.round(Math.max(0, Math.min(1, share)) * 1000) / 1000;
  return [within((clientX - left) / width), within((clientY - top) / height)];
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
  if (unfinished) throw new Refusal(`${unfinished.name.value} needs ${unfinished.kind === "lines" ? "two ends" : "three corners or more"}`);
  finish();
  await call("PUT", `${editor.dataset.apiPath}/layout`, asLayout());
  saved = JSON.stringify(asLayout());
  toast("Saved. It applies from now on.");
}

// An offline camera's last event stands in for it. Until there is a live picture, it keeps asking.
async function loadPicture() {
  const jpeg = await send("GET", `${editor.dataset.apiPath}/picture`).then((response) => response.blob(), () => null);
  const source = jpeg?.size ? URL.createObjectURL(jpeg) : editor.dataset.fallback;
  if (source && source !== picture.getAttribute("src")) Object.assign(picture, { src: source, hidden: false });
  if (!jpeg?.size) setTimeout(loadPicture, 2000);
}

board.onpointerdown = (press) => {
  const { corner } = press.target;
  if (!drawing) {
    dragged = corner;
    if (corner) board.setPointerCapture(press.pointerId);
  } else if (corner?.shape !== drawing) {
    drawing.points.push(pointOf(press));
    if (drawing.points.length === (drawing.kind === "lines" ? 2 : MOST_CORNERS)) drawing = null;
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
  attempt(event.submitter, save);
};
addEventListener("beforeunload", (leaving) => saved === JSON.stringify(asLayout()) || leaving.preventDefault());

for (const [kind, stored] of Object.entries(JSON.parse(editor.dataset.layout))) {
  for (const { name, corners, start, end } of stored) add(kind, name, corners ?? [start, end]);
}
saved = JSON.stringify(asLayout());
new ResizeObserver(draw).observe(board);
loadPicture();
