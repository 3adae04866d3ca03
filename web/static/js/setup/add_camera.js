// Finds cameras on the network, and previews one before it is added.

import { call, lines, send } from "../api.js";
import { onResponse, read } from "../forms.js";
import { $, make, runAction, toast } from "../page.js";

const [form, stage] = [$("#new-camera"), $("#preview")];
const [image, caption] = [$("img", stage), $(".stamp", stage)];
let previewing = null;

async function find() {
  const { devices } = await call("POST", "/api/cameras/discover");
  const buttons = devices.map(({ url, name, model }) => {
    const onclick = () => {
      form.elements.url.value = url;
      form.elements.name.value ||= name ?? "";
      form.elements.user.focus();
    };
    return make("button", { type: "button", textContent: [name ?? model, url].filter(Boolean).join(", "), onclick });
  });
  const none = "No camera answered. Turn ONVIF on in the camera's own settings, or type its address.";
  $("#found").replaceChildren(...(buttons.length ? buttons : [make("p", { className: "note", textContent: none })]));
}

function stopPreview() {
  previewing?.abort();
  stage.hidden = image.hidden = true;
}

// Returns once the camera has answered, and goes on showing it.
async function preview() {
  stopPreview();
  const { signal } = (previewing = new AbortController());
  const { name, ...address } = read(form);
  const messages = lines(await send("POST", "/api/cameras/preview", address, signal));
  [caption.textContent, stage.hidden] = ["Waiting for a picture…", false];
  follow(messages).then(
    () => (caption.textContent = "The preview has ended"),
    (error) => signal.aborted || (caption.textContent = error.message),
  );
}

async function follow(messages) {
  let streamInfo = "";
  for await (const { stream, jpeg } of messages) {
    if (stream) streamInfo = `${stream.codec}, ${stream.width} × ${stream.height}, ${stream.fps} fps`;
    if (!jpeg) continue;
    URL.revokeObjectURL(image.src);
    image.src = URL.createObjectURL(new Blob([Uint8Array.from(atob(jpeg), (each) => each.charCodeAt(0))]));
    image.hidden = false;
    if (caption.textContent !== streamInfo) caption.textContent = streamInfo;
  }
}

$("#find").onclick = (click) => runAction(click.currentTarget, find);
$("#try").onclick = (click) => form.elements.url.reportValidity() && runAction(click.currentTarget, preview);
form.addEventListener("submit", stopPreview); // Some cameras take only one connection.
onResponse("POST /api/cameras", ({ name, faults }) => {
  toast(faults.length ? `${name} was added, but ${faults[0]}. It will be tried again.` : `${name} was added.`, faults.length ? "bad" : "");
});
