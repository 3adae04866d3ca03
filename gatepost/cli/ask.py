"""The commands that ask questions, and that list, show and remove conversations."""

from typing import Annotated

import typer
from typer import Argument, Option

from common.text import format_count, format_datetime
from gatepost.cli import common, inputs, terminal
from gatepost.cli.common import Json
from gatepost.errors import CommandError

conversation_app = typer.Typer(help="List, show and remove conversations.", rich_markup_mode=None)
ConversationId = Annotated[str, Argument(metavar="ID", help="As `conversation list` shows it.")]


def ask(
    text: Annotated[
        str | None, Argument(metavar="TEXT", help="A question, such as 'what happened today?'")
    ] = None,
    form: Annotated[
        str | None,
        Option(metavar="JSON", help="A question as fields, like `reading.question`, instead of TEXT."),
    ] = None,
    now: Annotated[str | None, Option(metavar="TIME", help="Answer as if it were this time.")] = None,
    conversation: Annotated[
        str | None,
        Option(
            "--conversation",
            "-c",
            metavar="ID",
            help="Any word. Questions with the same ID form a conversation.",
        ),
    ] = None,
    gaps: Annotated[bool, Option("--gaps", help="Also list the longest gaps in what was watched.")] = False,
    as_json: Json = False,
) -> None:
    """Ask about the footage, in plain words."""
    from agent.query.options import read_question
    from gatepost.rpc.messages import AskRequest

    if (text is None) == (form is None):
        raise CommandError("give either a question as TEXT, or --form")
    settings = common.start()
    request = AskRequest(
        asked=inputs.read_text("The question", text or "")
        if form is None
        else read_question(form, settings.timezone),
        now=inputs.read_time("--now", now, settings.timezone),
        conversation=None if conversation is None else inputs.read_text("--conversation", conversation),
    )
    answer = common.call(request, settings, write=conversation is not None)
    if as_json:
        terminal.show_json(answer)
    else:
        terminal.show_text("\n".join([answer.answer, *(f"  {line}" for line in answer.gap_details if gaps)]))


@conversation_app.command("list")
def list_conversations(as_json: Json = False) -> None:
    """List the latest conversations."""
    with common.read_only_agent(common.start()) as agent:
        found = agent.conversations.all()
    lines = [
        f"{each.id}: {each.title} ({format_count(each.turns, 'question')}, {format_datetime(each.updated)})"
        for each in found
    ]
    terminal.show_result(as_json, {"conversations": found}, *lines or ["There are no conversations."])


@conversation_app.command("show")
def show_conversation(conversation: ConversationId, as_json: Json = False) -> None:
    """Show a conversation's questions and answers."""
    with common.read_only_agent(common.start()) as agent:
        found = agent.conversations.get(inputs.read_text("The ID", conversation))
    if as_json:
        terminal.show_json(found)
    else:
        terminal.show_text("\n\n".join(f"> {turn.question}\n{turn.answer.answer}" for turn in found.turns))


@conversation_app.command("remove")
def remove_conversation(conversation: ConversationId, as_json: Json = False) -> None:
    """Remove a conversation."""
    from gatepost.rpc.messages import RemoveConversationRequest

    result = common.call(RemoveConversationRequest(conversation=inputs.read_text("The ID", conversation)))
    terminal.show_result(as_json, result, f"Removed the conversation {conversation}.")
