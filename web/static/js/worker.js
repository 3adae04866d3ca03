// Replaces the browser's error page when Gatepost cannot be reached. It caches no footage and no page.

const OFFLINE = `<!doctype html><html lang="en"><meta charset="utf-8"><title>Gatepost</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<meta http-equiv="refresh" content="10">
<body style="font: 1rem/1.5 system-ui; text-align: center; margin: 30vh 1rem">
<h1>Gatepost cannot be reached</h1><p>Check that its machine is on, and that you are on its network.
This page tries again by itself.</p>`;

self.addEventListener("install", () => self.skipWaiting());
self.addEventListener("fetch", (event) => {
  if (event.request.mode !== "navigate" || new URL(event.request.url).pathname.startsWith("/api/")) return;
  const offline = () => new Response(OFFLINE, { status: 503, headers: { "Content-Type": "text/html" } });
  event.respondWith(fetch(event.request).catch(offline));
});
