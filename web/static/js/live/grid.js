// Keeps each tile showing its camera: as video if this browser can play it, and otherwise as pictures.

import { pause, send } from "../api.js";
import { $, $$, make, whenShown } from "../page.js";
import { Unplayable, playFeed } from "./feed.js";

// A browser opens six connections to a server, and pictures and the page need some.
const MOST_VIDEOS = 4;
const PICTURE_MS = 700;
const PICTURES_BETWEEN_TRIES = 4;

const inView = new WeakSet();
const started = new WeakSet();
const watcher = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) inView[isIntersecting ? "add" : "delete"](target);
});
let numVideos = 0;

async function keepShowing(tile) {
  const isWanted = () => tile.isConnected && inView.has(tile) && !document.hidden;
  const picture = make("img", { alt: "", hidden: true });
  let canPlay = tile.dataset.shows === "video";
  tile.append(picture);
  for (let turn = 0; tile.isConnected; await pause(isWanted() ? PICTURE_MS : 100)) {
    if (!isWanted()) continue;
    await showPicture(tile, picture);
    if (canPlay && numVideos < MOST_VIDEOS && turn++ % PICTURES_BETWEEN_TRIES === 0) {
      canPlay = await showVideo(tile, isWanted);
    }
  }
  watcher.unobserve(tile);
}

// A picture that is no longer live is taken away, lest it pass for the present.
async function showPicture(tile, picture) {
  const jpeg = await send("GET", `/api/cameras/${tile.dataset.camera}/picture`, undefined, AbortSignal.timeout(8000))
    .then((response) => response.blob())
    .catch(() => null);
  URL.revokeObjectURL(picture.src);
  picture.hidden = !jpeg?.size;
  $(".cover", tile).hidden = !picture.hidden;
  if (!picture.hidden) picture.src = URL.createObjectURL(jpeg);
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
    console.info("Showing pictures in place of video.", error);
    return !(error instanceof Unplayable);
  } finally {
    numVideos--;
    video.remove();
  }
}

whenShown(() => {
  for (const tile of $$("[data-camera]:not([data-shows=none])")) {
    if (started.has(tile)) continue;
    started.add(tile);
    watcher.observe(tile);
    keepShowing(tile);
  }
});
