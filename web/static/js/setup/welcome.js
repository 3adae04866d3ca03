// The models start to come as soon as the first page is open.

import { $ } from "../page.js";
import "../forms.js";

if (!$("#downloads li")) $("#step-models button").click();
