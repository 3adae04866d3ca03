// Plays a card's clip, quickly and in place, while the pointer or the keyboard rests on it.

import { $, make, on } from "./page.js";

const REST_MS = 350;
const SPEED = 2;

let current = null;
let timer = null;

function start(link) {
  if (link === current) return;
  stopPeeking();
  const still = $("[data-clip]", link);
  if (!still || matchMedia("(prefers-reduced-motion: reduce)").matches) return;
  current = link;
  timer = setTimeout(() => {
    const video = make("video", { muted: true, loop: true, autoplay: true, playsInline: true, ariaHidden: "true" });
    video.defaultPlaybackRate = SPEED;
    video.onplaying = () => video.classList.add("playing");
    video.src = still.dataset.clip;
    $(".peek", still).replaceChildren(video);
  }, REST_MS);
}

export function stopPeeking() {
  clearTimeout(timer);
  const video = current && $("video", current);
  video?.removeAttribute("src");
  video?.load(); // Only this ends its download.
  video?.remove();
  current = null;
}

on("pointerover", "a.open", (link, event) => event.pointerType === "mouse" && start(link));
on("pointerout", "a.open", (link, event) => link.contains(event.relatedTarget) || stopPeeking());
on("focusin", "a.open:focus-visible", start);
on("focusout", "a.open", stopPeeking);
