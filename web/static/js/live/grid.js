// Keeps each tile showing its camera: as video if this browser can play it, and otherwise as still images.

import { send, sleep } from "../api.js";
import { $, $$, make, onRender } from "../page.js";
import { Unplayable, playFeed } from "./feed.js";

// A browser opens six connections to a server, and images and the page need some.
const MAX_VIDEOS = 4;
const IMAGE_INTERVAL_MS = 700;
const IMAGES_BETWEEN_TRIES = 4;

const inView = new WeakSet();
const started = new WeakSet();
const observer = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) inView[isIntersecting ? "add" : "delete"](target);
});
let numVideos = 0;

async function keepShowing(tile) {
  const isWanted = () => tile.isConnected && inView.has(tile) && !document.hidden;
  const image = make("img", { alt: "", hidden: true });
  let canPlay = tile.dataset.shows === "video";
  tile.append(image);
  for (let turn = 0; tile.isConnected; await sleep(isWanted() ? IMAGE_INTERVAL_MS : 100)) {
    if (!isWanted()) continue;
    await showImage(tile, image);
    if (canPlay && numVideos < MAX_VIDEOS && turn++ % IMAGES_BETWEEN_TRIES === 0) {
      canPlay = await showVideo(tile, isWanted);
    }
  }
  observer.unobserve(tile);
}

// Hides the image when no new one comes, so that an old image is not mistaken for a live one.
async function showImage(tile, image) {
  const jpeg = await send("GET", `/api/cameras/${tile.dataset.camera}/picture`, undefined, AbortSignal.timeout(8000))
    .then((response) => response.blob())
    .catch(() => null);
  URL.revokeObjectURL(image.src);
  image.hidden = !jpeg?.size;
  $(".cover", tile).hidden = !image.hidden;
  if (!image.hidden) image.src = URL.createObjectURL(jpeg);
}

// Returns whether it is worth another try.
async function showVideo(tile, isWanted) {
  const video = make("video", { muted: true, playsInline: true, disableRemotePlayback: true });
  tile.append(video);
  numVideos++;
  try {
    await playFeed(video, `/api/cameras/${tile.dataset.camera}/video`, isWanted);
    return true;
  } catch (error) {
    console.info("Showing still images in place of video.", error);
    return !(error instanceof Unplayable);
  } finally {
    numVideos--;
    video.remove();
  }
}

onRender(() => {
  for (const tile of $$("[data-camera]:not([data-shows=none])")) {
    if (started.has(tile)) continue;
    started.add(tile);
    observer.observe(tile);
    keepShowing(tile);
  }
});
