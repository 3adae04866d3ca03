// Says whether a camera still answers after its settings were changed.

import { onResponse } from "../forms.js";
import { $, toast } from "../page.js";

onResponse($("#options form").dataset.api, ({ faults: [problem] }) => {
  toast(problem ? `Saved, but ${problem}.` : "Saved.", problem ? "bad" : "");
});
