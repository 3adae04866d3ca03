// Shows the result of an engine's test.

import { onResponse } from "../forms.js";
import { toast } from "../page.js";

onResponse("POST /api/engines/test", ({ ok, steps }) => {
  if (ok) toast(`It passed: ${steps.map(({ name, seconds }) => `${name} in ${seconds.toFixed(1)} s`).join(", ")}.`);
  for (const step of steps) if (!step.ok) toast(`It failed on ${step.name}: ${step.detail}`, "bad");
});
