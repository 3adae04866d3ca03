// Keeps the Live page's pictures and badges fresh. Without this script, reloading the page does.

const PICTURE_MS = 1000;
const HEALTH_MS = 2000;
const PATIENCE_MS = 8000;

// The next turn starts only after the last has ended, so a slow server is never sent a backlog.
async function repeat(work, pauseMs) {
  for (;;) {
    if (!document.hidden) await work();
    await new Promise((wake) => setTimeout(wake, pauseMs));
  }
}

async function refreshPicture(card) {
  const shown = card.querySelector("img");
  const next = shown.cloneNode();
  next.src = `/live/picture?${new URLSearchParams({ camera: card.dataset.camera, at: Date.now() })}`;
  next.hidden = await next.decode().then(() => false, () => true);
  shown.replaceWith(next);
}

async function fetchPage() {
  try {
    const response = await fetch("/live", { signal: AbortSignal.timeout(PATIENCE_MS) });
    return response.ok ? new DOMParser().parseFromString(await response.text(), "text/html") : null;
  } catch {
    return null;
  }
}

async function refreshHealth() {
  const page = await fetchPage();
  document.body.classList.toggle("unreachable", !page);
  document.getElementById("unreachable").hidden = Boolean(page);
  if (!page) return;
  const [shown, fresh] = [cards(document), cards(page)];
  if (names(shown) !== names(fresh)) return location.reload();
  shown.forEach((card, index) => {
    const [before, after] = [card, fresh[index]].map((each) => each.querySelector(".about"));
    if (!before.isEqualNode(after)) before.replaceWith(after);
  });
}

const cards = (page) => [...page.querySelectorAll("[data-camera]")];
const names = (list) => JSON.stringify(list.map((card) => card.dataset.camera));

for (const card of cards(document)) repeat(() => refreshPicture(card), PICTURE_MS);
repeat(refreshHealth, HEALTH_MS);
