// Runs on every page that needs a login.

import "./forms.js";
import "./clip_preview.js";
import { send } from "./api.js";
import { $, $$, make, onRender } from "./page.js";
import { refreshEvery, refreshOnUpdates } from "./refresh.js";

const { follows } = $("#main").dataset;
if (follows === "updates") refreshOnUpdates();
else if (follows) refreshEvery(Number(follows));

// Loads the parts that are slow to render, after the page. The server's templates have escaped them.
onRender(async () => {
  for (const part of $$("[data-load]")) {
    const url = part.dataset.load;
    delete part.dataset.load;
    try {
      part.innerHTML = await (await send("GET", url)).text();
    } catch (error) {
      part.replaceChildren(make("p", { className: "muted", textContent: error.message }));
    }
  }
});

navigator.serviceWorker?.register("/worker.js").catch((error) => {
  console.info("Gatepost cannot be installed until its certificate is trusted.", error);
});
