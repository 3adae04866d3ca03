// Finds cameras on the network, and previews one before it is added.

import { call, lines, send } from "../api.js";
import { onAnswer, read } from "../forms.js";
import { $, attempt, make, toast } from "../page.js";

const [form, stage] = [$("#new-camera"), $("#preview")];
const [picture, caption] = [$("img", stage), $(".stamp", stage)];
let previewing = null;

async function find() {
  const { devices } = await call("POST", "/api/cameras/discover");
  const offers = devices.map(({ url, name, model }) => {
    const onclick = () => {
      form.elements.url.value = url;
      form.elements.name.value ||= name ?? "";
      form.elements.user.focus();
    };
    return make("button", { type: "button", textContent: [name ?? model, url].filter(Boolean).join(", "), onclick });
  });
  const none = "No camera answered. Turn ONVIF on in the camera's own settings, or type its address.";
  $("#found").replaceChildren(...(offers.length ? offers : [make("p", { className: "note", textContent: none })]));
}

function stopPreview() {
  previewing?.abort();
  stage.hidden = picture.hidden = true;
}

// Returns once the camera has answered, and goes on showing it.
async function preview() {
  stopPreview();
  const { signal } = (previewing = new AbortController());
  const { name, ...address } = read(form);
  const news = lines(await send("POST", "/api/cameras/preview", address, signal));
  [caption.textContent, stage.hidden] = ["Waiting for a picture…", false];
  follow(news).then(
    () => (caption.textContent = "The preview has ended"),
    (error) => signal.aborted || (caption.textContent = error.message),
  );
}

async function follow(news) {
  let facts = "";
  for await (const { stream, jpeg } of news) {
    if (stream) facts = `${stream.codec}, ${stream.width} × ${stream.height}, ${stream.fps} fps`;
    if (!jpeg) continue;
    URL.revokeObjectURL(picture.src);
    picture.src = URL.createObjectURL(new Blob([Uint8Array.from(atob(jpeg), (each) => each.charCodeAt(0))]));
    picture.hidden = false;
    if (caption.textContent !== facts) caption.textContent = facts;
  }
}

$("#find").onclick = (click) => attempt(click.currentTarget, find);
$("#try").onclick = (click) => form.elements.url.reportValidity() && attempt(click.currentTarget, preview);
form.addEventListener("submit", stopPreview); // Some cameras take only one connection.
onAnswer("POST /api/cameras", ({ name, faults }) => {
  toast(faults.length ? `${name} was added, but ${faults[0]}. It will be tried again.` : `${name} was added.`, faults.length ? "bad" : "");
});
