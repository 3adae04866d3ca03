// Asks before events are deleted, and offers to erase their recording and the names' pictures too.

import { Refusal, call } from "./api.js";
import { $, counted, toast } from "./page.js";

const PATH = "/api/events/delete";

const length = (seconds) => (seconds < 120 ? counted(seconds, "second") : counted(Math.round(seconds / 60), "minute"));
const causes = (kept) => [...new Set(Object.values(kept))].join(", or ");

// Throws an AbortError if the owner cancels, and a Refusal if nothing could be deleted.
export async function deleteEvents(ids, beforeDeleting = () => {}) {
  const plan = refuseNothing(await call("POST", PATH, { ids, dry_run: true }));
  const choices = await ask(plan);
  beforeDeleting();
  const done = refuseNothing(await call("POST", PATH, { ids: plan.deleted, ...choices }));
  toast(`Deleted ${counted(done.deleted.length, "event")}.`);
  const kept = { ...plan.kept, ...done.kept };
  if (causes(kept)) toast(`Kept ${Object.keys(kept).length}: ${causes(kept)}.`, "bad");
  for (const warning of done.warnings) toast(new Refusal(warning).message, "bad");
  return done;
}

function refuseNothing(deletion) {
  if (!deletion.deleted.length) throw new Refusal(`Nothing was deleted: ${causes(deletion.kept)}`);
  return deletion;
}

function ask({ deleted, recording, names }) {
  const dialog = $("#deleting");
  const form = $("form", dialog);
  const say = (part, text) => Object.assign($(`[data-part=${part}]`, dialog), { textContent: text, hidden: !text });
  const others = recording.other_event_ids.length;
  form.reset();
  say("title", `Delete ${counted(deleted.length, "event")}?`);
  say("recording", `Also erase ${length(recording.seconds)} of continuous recording`);
  say("shared", others ? `${counted(others, "other event")} will lose video too, because whole files are erased.` : "");
  say("names", `Also erase the pictures saved as ${names.map((name) => `“${name}”`).join(", ")}`);
  say(
    "protected",
    recording.protected_seconds
      ? `${length(recording.protected_seconds)} of the recording also show a protected or ongoing event, and will be kept.`
      : "",
  );
  $("#erase-recording").hidden = !recording.seconds;
  $("#erase-names").hidden = !names.length;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((accept, cancel) => {
    dialog.onclose = () => {
      if (dialog.returnValue !== "yes") return cancel(new DOMException("", "AbortError"));
      accept({ erase_recording: form.erase_recording.checked, erase_names: form.erase_names.checked });
    };
  });
}
