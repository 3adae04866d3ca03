// Plays an event's clip with each track's box and path over it.

import { call } from "./api.js";
import { deleteEvents } from "./deleting.js";
import { $, on, onRender, runAction, shortcut, toast } from "./page.js";

const COLOURS = ["#5df2b5", "#ffd166", "#7cc7ff", "#ff9ecb", "#c7a6ff"];
const LINGER_S = 0.4;

let stage = null;
let trails = [];

async function setUp() {
  if (stage === $(".stage[data-event]") || !(stage = $(".stage[data-event]"))) return;
  const [video, cover] = [$("video", stage), $(".cover", stage)];
  const begin = () => {
    video.currentTime = Number(location.hash.match(/t=([\d.]+)/)?.[1] ?? stage.dataset.leadIn);
    if (matchMedia("(prefers-reduced-motion: reduce)").matches) return;
    video.play().catch((error) => console.info("The clip waits to be started.", error));
  };
  cover.hidden = !video.error;
  video.onerror = () => (cover.hidden = false);
  video.onplay = video.onseeked = draw;
  if (video.readyState) begin();
  else video.onloadedmetadata = begin;
  try {
    ({ trails } = await call("GET", `/api/events/${stage.dataset.event}/trails`));
    draw();
  } catch (error) {
    toast(error.message, "bad");
  }
}

let frame = 0;
function draw() {
  cancelAnimationFrame(frame);
  if (!stage) return;
  const [video, canvas] = [$("video", stage), $("canvas", stage)];
  canvas.width = video.clientWidth * devicePixelRatio;
  canvas.height = video.clientHeight * devicePixelRatio;
  if (!video.paused) frame = requestAnimationFrame(draw);
  if (!$("#boxes").checked || !video.videoWidth) return;
  const context = canvas.getContext("2d");
  const scale = Math.min(video.clientWidth / video.videoWidth, video.clientHeight / video.videoHeight);
  const [width, height] = [video.videoWidth * scale, video.videoHeight * scale];
  context.scale(devicePixelRatio, devicePixelRatio);
  context.translate((video.clientWidth - width) / 2, (video.clientHeight - height) / 2);
  trails.forEach(({ label, points }, index) => {
    const scaled = points.map(([at, ...box]) => [at, ...box.map((edge, side) => edge * (side % 2 ? height : width))]);
    drawTrail(context, label, scaled, video.currentTime - stage.dataset.leadIn, COLOURS[index % COLOURS.length]);
  });
}

function drawTrail(context, label, points, now, colour) {
  Object.assign(context, { strokeStyle: colour, fillStyle: colour, lineWidth: 2, lineJoin: "round", globalAlpha: 0.7 });
  context.beginPath();
  for (const [at, left, , right, bottom] of points) if (at <= now) context.lineTo((left + right) / 2, bottom);
  context.stroke();
  const box = boxAt(points, now);
  if (!box) return;
  const [left, top, right, bottom] = box;
  Object.assign(context, { globalAlpha: 1, font: "600 12px system-ui" });
  context.strokeRect(left, top, right - left, bottom - top);
  const tagTop = Math.max(top - 18, 0);
  context.fillRect(left - 1, tagTop, context.measureText(label).width + 10, 18);
  context.fillStyle = "#10201a";
  context.fillText(label, left + 4, tagTop + 13);
}

// The detector sees only some frames, so between them the box is interpolated.
function boxAt(points, now) {
  if (!points.length || now < points[0][0] - LINGER_S || now > points.at(-1)[0] + LINGER_S) return null;
  const next = points.findIndex(([at]) => at >= now);
  if (next < 1) return points.at(next).slice(1);
  const [before, after] = [points[next - 1], points[next]];
  const fraction = (now - before[0]) / (after[0] - before[0]);
  return before.map((edge, side) => edge + fraction * (after[side] - edge)).slice(1);
}

on("click", "button[data-deletes]", (button) =>
  runAction(button, async () => {
    const { warnings } = await deleteEvents([Number(button.dataset.deletes)]);
    if (!warnings.length) location.assign("/");
  }),
);
on("change", "#boxes", draw);
addEventListener("resize", draw);
document.addEventListener("keydown", (press) => {
  const key = shortcut(press);
  if (/^[a-z]$/.test(key) && !press.repeat) $(`[aria-keyshortcuts=${key}]`)?.click();
});
onRender(setUp);
