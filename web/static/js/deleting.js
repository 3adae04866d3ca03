// Asks before events are deleted, and offers to erase their recording and the names' pictures too.

import { UserError, call } from "./api.js";
import { $, formatCount, toast } from "./page.js";

const PATH = "/api/events/delete";

const formatLength = (seconds) => (seconds < 120 ? formatCount(seconds, "second") : formatCount(Math.round(seconds / 60), "minute"));
const causes = (kept) => [...new Set(Object.values(kept))].join(", or ");

// Throws an AbortError if the owner cancels, and a UserError if nothing could be deleted.
export async function deleteEvents(ids, beforeDeleting = () => {}) {
  const plan = requireDeleted(await call("POST", PATH, { ids, dry_run: true }));
  const choices = await askToConfirm(plan);
  beforeDeleting();
  const done = requireDeleted(await call("POST", PATH, { ids: plan.deleted, ...choices }));
  toast(`Deleted ${formatCount(done.deleted.length, "event")}.`);
  const kept = { ...plan.kept, ...done.kept };
  if (causes(kept)) toast(`Kept ${Object.keys(kept).length}: ${causes(kept)}.`, "bad");
  for (const warning of done.warnings) toast(new UserError(warning).message, "bad");
  return done;
}

function requireDeleted(deletion) {
  if (!deletion.deleted.length) throw new UserError(`Nothing was deleted: ${causes(deletion.kept)}`);
  return deletion;
}

function askToConfirm({ deleted, recording, names }) {
  const dialog = $("#deleting");
  const form = $("form", dialog);
  const setText = (part, text) => Object.assign($(`[data-part=${part}]`, dialog), { textContent: text, hidden: !text });
  const others = recording.other_event_ids.length;
  form.reset();
  setText("title", `Delete ${formatCount(deleted.length, "event")}?`);
  setText("recording", `Also erase ${formatLength(recording.seconds)} of continuous recording`);
  setText("shared", others ? `${formatCount(others, "other event")} will lose video too, because whole files are erased.` : "");
  setText("names", `Also erase the pictures saved as ${names.map((name) => `“${name}”`).join(", ")}`);
  setText(
    "protected",
    recording.protected_seconds
      ? `${formatLength(recording.protected_seconds)} of the recording also show a protected or ongoing event, and will be kept.`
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
