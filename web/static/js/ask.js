// Sends a question, and shows its answer as it comes. The server's templates have escaped the parts.

import { UserError, lines, send } from "./api.js";
import { $, $$, make, on } from "./page.js";

const form = $("#question");
const about = Number(form.dataset.about) || null;
const conversation = about ? null : crypto.getRandomValues(new Uint32Array(2)).join("-");
let request = null;

async function ask(text) {
  request?.abort();
  const { signal } = (request = new AbortController());
  const [turn, answer] = [make("article", { className: "turn stack" }), make("div", { className: "answer stack" })];
  answer.append(make("p", { className: "working", textContent: "Reading the question…" }));
  turn.append(make("p", { className: "asked", textContent: text }), answer);
  for (const suggestion of $$("#ideas, #thread [data-say]")) suggestion.remove();
  $("#thread").append(turn);
  turn.scrollIntoView({ block: "nearest" });
  try {
    let isComplete = false;
    for await (const part of lines(await send("POST", "/ask", { text, conversation, about, chart: true }, signal))) {
      answer.innerHTML = part.html;
      isComplete = part.is_last;
    }
    if (!isComplete) throw new UserError("The answer was cut off");
    turn.scrollIntoView({ block: about ? "nearest" : "start" });
  } catch (error) {
    const textContent = signal.aborted ? "Cancelled by the next question." : error.message;
    answer.replaceChildren(make("p", { className: signal.aborted ? "muted" : "note bad", textContent }));
    if (!signal.aborted) form.elements.text.value ||= text;
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  ask(form.elements.text.value);
  form.reset();
});
on("click", "[data-say]", (button) => {
  ask(button.dataset.say);
  if (matchMedia("(pointer: fine)").matches) form.elements.text.focus();
});
