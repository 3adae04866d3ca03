// Turns this browser into a camera: sends its frames one at a time, keeps the screen on, and reconnects.

import { sleep } from "./api.js";
import { $, make } from "./page.js";

const FRAME_INTERVAL_MS = 200;
const MAX_SIDE = 1280;
const QUALITY = 0.7;
const TIMEOUT_MS = 10000;
const RETRY_MS = 2000;

if (location.hash) {
  localStorage.phoneToken = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
}
addEventListener("hashchange", () => location.reload());

const [video, canvas] = [$("#lens"), make("canvas")];
let isSending = false;
let isLooping = false;
let wakeLock = null;

function showStatus(text, tone = "") {
  const state = $("#state");
  if (state.textContent !== text) Object.assign(state, { textContent: text, className: `note ${tone}` });
}

const videoTrack = () => video.srcObject?.getVideoTracks()[0];

async function openCamera() {
  videoTrack()?.stop();
  const wanted = { facingMode: localStorage.phoneFacing ?? "environment", width: { ideal: MAX_SIDE } };
  video.srcObject = await navigator.mediaDevices.getUserMedia({ video: wanted });
  await video.play();
}

// Safari grants a page's first lock only if it is asked for during a tap, before anything is awaited. The browser takes the
// lock away whenever the page is hidden, and then grants the next without a tap.
async function stayAwake(isInTap = false) {
  if (!isSending || document.hidden || (wakeLock && !wakeLock.released)) return;
  let advice = "";
  try {
    const granted = await navigator.wakeLock.request("screen");
    if (!isSending || (wakeLock && !wakeLock.released)) granted.release();
    else wakeLock = granted;
  } catch {
    const tapMayHelp = navigator.wakeLock && !isInTap;
    advice = tapMayHelp
      ? "Tap this page once, so that the phone stays awake."
      : "This phone may go to sleep. Turn off its auto-lock and power saving.";
  }
  Object.assign($("#may-sleep"), { textContent: advice, hidden: !advice });
}

async function sendFrame() {
  const scale = Math.min(1, MAX_SIDE / Math.max(video.videoWidth, video.videoHeight));
  [canvas.width, canvas.height] = [video.videoWidth, video.videoHeight].map((side) => 2 * Math.round((side * scale) / 2));
  canvas.getContext("2d").drawImage(video, 0, 0, canvas.width, canvas.height);
  const body = await new Promise((done) => canvas.toBlob(done, "image/jpeg", QUALITY));
  const stop = new AbortController(); // Old phones lack AbortSignal.timeout.
  const timer = setTimeout(() => stop.abort(), TIMEOUT_MS);
  try {
    const headers = { Authorization: `Bearer ${localStorage.phoneToken}` };
    const response = await fetch("/api/phone/pictures", { method: "POST", headers, body, signal: stop.signal });
    return { status: response.status, ...(await response.json()) };
  } catch (error) {
    throw new Error("Gatepost cannot be reached", { cause: error });
  } finally {
    clearTimeout(timer);
  }
}

async function step() {
  // A hidden page gets no new frames, and an old one must not be sent as a live one.
  if (document.hidden || videoTrack()?.muted) return showStatus("Paused until this page is in front.", "warn");
  if (videoTrack()?.readyState !== "live") await openCamera();
  if (video.paused) await video.play();
  const { status, camera, error } = await sendFrame();
  if (status === 401) return end("This phone is no longer paired. Scan a new code, from Cameras in the dashboard.");
  if (error) throw new Error(error);
  if (isSending) showStatus(`Sending as ${camera}.`, "good");
}

async function keepSending() {
  isLooping = true;
  while (isSending) {
    const due = sleep(FRAME_INTERVAL_MS);
    try {
      await step();
    } catch (error) {
      if (error.name === "NotAllowedError") end("Allow this page to use the camera, then press Start.");
      else showStatus(`${error.message}. Trying again…`, "warn");
      await sleep(RETRY_MS);
    }
    await due;
  }
  isLooping = false;
  videoTrack()?.stop();
}

function setSending(isOn) {
  isSending = isOn;
  localStorage.phoneIsOn = isOn ? "yes" : "";
  Object.assign($("#start"), { disabled: false, textContent: isOn ? "Stop" : "Start" });
  $("#flip").disabled = $("#dim").disabled = !isOn;
  showStatus(isOn ? "Opening the camera…" : "Press Start to send this phone's picture to Gatepost.");
  if (isOn && !isLooping) keepSending();
  if (!isOn) {
    wakeLock?.release();
    wakeLock = null;
    $("#may-sleep").hidden = true;
  }
}

function end(why) {
  setSending(false);
  $("#curtain").hidden = true;
  showStatus(why, "bad");
}

$("#start").onclick = () => setSending(!isSending);
// Any tap will do. One on Start gets here after the line above.
document.documentElement.onclick = () => stayAwake(true);
document.addEventListener("visibilitychange", () => stayAwake());
setInterval(() => $("#may-sleep").hidden && stayAwake(), RETRY_MS); // Power saving can take the lock away too.
$("#dim").onclick = () => ($("#curtain").hidden = false);
$("#curtain").onclick = () => ($("#curtain").hidden = true);
$("#flip").onclick = () => {
  localStorage.phoneFacing = localStorage.phoneFacing === "user" ? "environment" : "user";
  videoTrack()?.stop();
};

if (!localStorage.phoneToken) showStatus("This phone is not paired. Scan the code from Cameras, in the dashboard.", "bad");
else if (!navigator.mediaDevices) showStatus("A browser allows its camera only over HTTPS. Start Gatepost with --tls.", "bad");
else setSending(Boolean(localStorage.phoneIsOn));
stayAwake();
