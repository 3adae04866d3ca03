// Sends a question, and shows its answer as it comes. The server's templates have escaped the parts.

import { UserError, lines, send } from "./api.js";
import { $, $$, make, on } from "./page.js";

const form = $("#question");
const about = Number(form.dataset.about) || null;
const { conversation } = form.dataset;
let request = null;

// `body` has the `text` of a question, or a whole `question` as a form.
export async function ask(body, title = body.text) {
  request?.abort();
  const { signal } = (request = new AbortController());
  const [turn, answer] = [make("article", { className: "turn stack" }), make("div", { className: "answer stack" })];
  answer.append(make("p", { className: "working", textContent: "Reading the question…" }));
  turn.append(make("p", { className: "asked", textContent: title }), answer);
  for (const outdated of $$("#thread [data-latest]")) outdated.remove();
  $("#thread").append(turn);
  turn.scrollIntoView({ block: "nearest" });
  try {
    let isComplete = false;
    for await (const part of lines(await send("POST", "/ask", { ...body, conversation, about, chart: true }, signal))) {
      answer.innerHTML = part.html;
      isComplete = part.is_last;
    }
    if (!isComplete) throw new UserError("The answer was cut off");
    turn.scrollIntoView({ block: about ? "nearest" : "start" });
    form.dispatchEvent(new Event("answered"));
  } catch (error) {
    const textContent = signal.aborted ? "Cancelled by the next question." : error.message;
    answer.replaceChildren(make("p", { className: signal.aborted ? "muted" : "note bad", textContent }));
    if (!signal.aborted) form.elements.text.value ||= body.text ?? "";
  }
}

// A phone would cover the answer with its keyboard.
export const focusQuestion = () => matchMedia("(pointer: fine)").matches && form.elements.text.focus();

form.addEventListener("submit", (event) => {
  event.preventDefault();
  ask({ text: form.elements.text.value });
  form.reset();
});
on("click", "[data-say]", (button) => {
  ask({ text: button.dataset.say });
  focusQuestion();
});
