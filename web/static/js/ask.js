// Sends a question, and shows its answer as it comes. The server's templates have escaped the parts.

import { Refusal, lines, send } from "./api.js";
import { $, $$, make, on } from "./page.js";

const form = $("#question");
const about = Number(form.dataset.about) || null;
const conversation = about ? null : crypto.getRandomValues(new Uint32Array(2)).join("-");
let asking = null;

async function ask(text) {
  asking?.abort();
  const { signal } = (asking = new AbortController());
  const [turn, answer] = [make("article", { className: "turn stack" }), make("div", { className: "answer stack" })];
  answer.append(make("p", { className: "working", textContent: "Reading the question…" }));
  turn.append(make("p", { className: "asked", textContent: text }), answer);
  for (const offer of $$("#ideas, #thread [data-say]")) offer.remove();
  $("#thread").append(turn);
  turn.scrollIntoView({ block: "nearest" });
  try {
    let isWhole = false;
    for await (const part of lines(await send("POST", "/ask", { text, conversation, about, chart: true }, signal))) {
      answer.innerHTML = part.html;
      isWhole = part.is_last;
    }
    if (!isWhole) throw new Refusal("The answer was cut off");
    turn.scrollIntoView({ block: about ? "nearest" : "start" });
  } catch (error) {
    const textContent = signal.aborted ? "Left for the next question." : error.message;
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
