// Scrubs through a day and plays it, clip after clip. Moments are in seconds from the day's start.

import { call } from "./api.js";
import { $, $$, on, onRender, shortcut, toast } from "./page.js";

const CLOSE_UP_S = 1200;
const DELAY_MS = 200;
const LEAD_IN_S = 1;
const SNAP_PX = 8;
const STEPS_S = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 };

// Swedish writes dates as ISO 8601 does.
const inSiteZone = new Intl.DateTimeFormat("sv-SE", {
  timeZone: document.body.dataset.zone,
  dateStyle: "short",
  timeStyle: "medium",
});

let player, video, key, moment, closeFrom, clip, timer;
let numRequests = 0;
let isHeld = false;

const lane = () => $(`#lane-${key}`) ?? $(".lane");
const starts = () => JSON.parse(lane().dataset.starts);
const dateOf = (seconds) => new Date((Number(player.dataset.start) + seconds) * 1000);
const secondsOf = (text) => Date.parse(text) / 1000 - player.dataset.start;
const local = (seconds) => inSiteZone.format(dateOf(seconds)).replace(" ", "T");
const clock = (seconds) => local(seconds).slice(11);

function show(seconds, { recentres = true } = {}) {
  moment = seconds;
  if (recentres && !(closeFrom <= moment && moment <= closeFrom + CLOSE_UP_S)) {
    closeFrom = Math.floor((moment - CLOSE_UP_S / 2) / 60) * 60;
  }
  $("#playing").textContent = $("#range").elements.camera.value = lane().dataset.name;
  $("#clock").textContent = clock(moment);
  $("#close-from").textContent = clock(closeFrom).slice(0, 5);
  $("#close-to").textContent = clock(closeFrom + CLOSE_UP_S).slice(0, 5);
  $("#close-up").setAttribute("viewBox", `${closeFrom} 0 ${CLOSE_UP_S} 40`);
  $("#close-up use").setAttribute("href", `#marks-${lane().dataset.key}`);
  Object.assign($("#fine"), { min: closeFrom, max: closeFrom + CLOSE_UP_S });
  for (const scrubber of $$(".strip input")) {
    scrubber.value = Math.floor(moment);
    scrubber.setAttribute("aria-valuetext", clock(moment));
    scrubber.classList.toggle("idle", !player.contains(scrubber) && !lane().contains(scrubber));
  }
}

function showCover(text) {
  Object.assign($(".cover", player), { textContent: text, hidden: !text });
}

function scrub(seconds, options) {
  video.pause();
  show(seconds, options);
  clearTimeout(timer);
  timer = setTimeout(() => play(seconds), DELAY_MS);
}

async function play(seconds) {
  const [number, camera] = [++numRequests, lane().dataset.name];
  if (clip?.camera === camera && clip.from <= seconds && seconds < clip.to - 0.5) return resume(seconds);
  if (video.hidden) showCover("Loading…");
  try {
    const found = await call("GET", `/api/footage/next?${new URLSearchParams({ camera, at: dateOf(seconds).toISOString() })}`);
    if (number !== numRequests) return;
    if (secondsOf(found.start) >= player.dataset.seconds) throw new Error("There is no more footage on this day.");
    clip = { camera, from: secondsOf(found.start), to: secondsOf(found.end) };
    if (clip.from > seconds + 5 && !isHeld) toast(`There is no footage until ${clock(clip.from)}.`);
    const span = new URLSearchParams({ camera, start: found.start, end: found.end });
    video.src = found.event_id ? `/api/events/${found.event_id}/clip` : `/api/footage?${span}`;
    resume(seconds);
  } catch (error) {
    if (number !== numRequests) return;
    [clip, video.hidden] = [null, true];
    showCover(error.message);
  }
}

function resume(seconds) {
  video.hidden = false;
  video.currentTime = Math.max(seconds - clip.from, 0);
  if (video.readyState) showCover("");
  if (!isHeld) video.play().catch((error) => console.info("The footage waits to be started.", error));
}

function jump(forwards) {
  const all = starts().map((start) => start - LEAD_IN_S);
  const found = forwards ? all.find((at) => at > moment + 0.5) : all.findLast((at) => at < moment - 3);
  if (found === undefined) toast(`There is no ${forwards ? "later" : "earlier"} event on this day.`);
  else scrub(found);
}

// A pixel of a whole day is over a minute, so a touch near an event is taken to mean that event.
function snapped(scrubber) {
  const [value, reach] = [Number(scrubber.value), (SNAP_PX * scrubber.max) / scrubber.clientWidth];
  const near = starts().filter((start) => Math.abs(start - value) < reach);
  return near.length ? near.reduce((a, b) => (Math.abs(a - value) < Math.abs(b - value) ? a : b)) - LEAD_IN_S : value;
}

function setUp() {
  if (player === $("#player") || !(player = $("#player"))) return;
  video = $("video", player);
  video.onloadeddata = () => showCover("");
  video.onerror = () => showCover("This footage is missing, or this browser cannot play it.");
  video.ontimeupdate = () => clip && !video.paused && show(clip.from + video.currentTime);
  video.onratechange = () => (video.defaultPlaybackRate = video.playbackRate);
  video.onended = () => play(clip.to);
  key = player.dataset.camera || ($$(".lane").find((each) => each.dataset.starts !== "[]") ?? $(".lane")).dataset.key;
  const first = player.dataset.at ? player.dataset.at - player.dataset.start : starts().at(-1) - LEAD_IN_S;
  show(Number.isNaN(first) ? 0 : first);
  if (!Number.isNaN(first)) play(first);
}

on("pointerdown", ".strip input", () => (isHeld = true));
for (const type of ["pointerup", "pointercancel"]) {
  addEventListener(type, () => {
    if (isHeld) scrub(moment, { recentres: false });
    isHeld = false;
  });
}
on("input", ".lane input", (scrubber) => {
  key = scrubber.closest(".lane").dataset.key;
  scrub(snapped(scrubber));
});
on("input", "#fine", (scrubber) => scrub(Number(scrubber.value), { recentres: false }));
on("keydown", ".strip input", (scrubber, press) => {
  if (!(press.key in STEPS_S)) return;
  press.preventDefault();
  key = scrubber.closest(".lane")?.dataset.key ?? key;
  scrub(moment + STEPS_S[press.key] * (scrubber.id === "fine" ? 5 : 60));
});
on("click", "#previous, #next", (button) => jump(button.id === "next"));
on("click", "[data-here]", (button) => (button.form.elements[button.dataset.here].value = local(moment)));
on("click", "#player summary", () => {
  const { start, end } = $("#range").elements;
  if (!start.value) [start.value, end.value] = [local(moment), local(moment + 60)];
});
document.addEventListener("keydown", (press) => {
  if (player && ["j", "k"].includes(shortcut(press))) jump(press.key === "j");
});
onRender(setUp);
