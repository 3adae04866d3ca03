// Plays a card's clip in place of its picture. Without this script, the picture is a plain link to the clip.

function play(still) {
  const video = document.createElement("video");
  video.controls = video.playsInline = video.autoplay = true;
  video.poster = still.querySelector("img").src;
  video.src = still.href;
  video.ariaLabel = still.ariaLabel;
  video.addEventListener("play", () => pauseAllBut(video));
  video.addEventListener("error", () => explainFailure(video));
  still.replaceWith(video);
  video.focus();
}

function pauseAllBut(playing) {
  for (const video of document.querySelectorAll("video")) {
    if (video !== playing) video.pause();
  }
}

function explainFailure(video) {
  const message = document.createElement("p");
  message.className = "unplayable";
  message.role = "alert";
  message.textContent = "This clip is missing, or this browser cannot play it.";
  video.replaceWith(message);
}

for (const video of document.querySelectorAll("video")) {
  if (video.error) explainFailure(video);
  else video.addEventListener("error", () => explainFailure(video));
}

document.addEventListener("click", (click) => {
  const still = click.target.closest("a.still");
  if (!still || click.metaKey || click.ctrlKey || click.shiftKey) return;
  click.preventDefault();
  play(still);
});
