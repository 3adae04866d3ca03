// Plays a card's clip at double speed, while the pointer or the keyboard focus is on the card.

import { $, make, on } from "./page.js";

const DELAY_MS = 350;
const SPEED = 2;

let current = null;
let timer = null;

function start(link) {
  if (link === current) return;
  stopClipPreview();
  const still = $("[data-clip]", link);
  if (!still || matchMedia("(prefers-reduced-motion: reduce)").matches) return;
  current = link;
  timer = setTimeout(() => {
    const video = make("video", { muted: true, loop: true, autoplay: true, playsInline: true, ariaHidden: "true" });
    video.defaultPlaybackRate = SPEED;
    video.onplaying = () => video.classList.add("playing");
    video.src = still.dataset.clip;
    $(".peek", still).replaceChildren(video);
  }, DELAY_MS);
}

export function stopClipPreview() {
  clearTimeout(timer);
  const video = current && $("video", current);
  video?.removeAttribute("src");
  video?.load(); // Only this ends its download.
  video?.remove();
  current = null;
}

on("pointerover", "a.open", (link, event) => event.pointerType === "mouse" && start(link));
on("pointerout", "a.open", (link, event) => link.contains(event.relatedTarget) || stopClipPreview());
on("focusin", "a.open:focus-visible", start);
on("focusout", "a.open", stopClipPreview);
