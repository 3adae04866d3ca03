// Says whether a camera still answers after its settings were changed.

import { onAnswer } from "../forms.js";
import { $, toast } from "../page.js";

onAnswer($("#options form").dataset.api, ({ faults: [fault] }) => {
  toast(fault ? `Saved, but ${fault}.` : "Saved.", fault ? "bad" : "");
});
