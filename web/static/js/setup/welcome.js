// Starts the model downloads as soon as the welcome page opens.

import { $ } from "../page.js";
import "../forms.js";

if (!$("#downloads li")) $("#step-models button").click();
