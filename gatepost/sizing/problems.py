"""Words a model's failure for the health report."""

import shlex

from agent.health.problem import Problem
from vlm_engine import DoesNotFit, DownloadFailed, ModelError, NoDiskSpace


def model_problem(role: str, error: ModelError, consequence: str) -> Problem:
    """`role` names the model by its job, as in "search model". `consequence` is a whole sentence."""
    if isinstance(error, NoDiskSpace):
        kind, summary = "model_no_disk_space", f"There is no disk space for the {role}"
        remedy = "Free some disk space. Gatepost tries again when it next needs the model."
    elif isinstance(error, DownloadFailed):
        kind, summary = "model_download_failed", f"The {role} could not be downloaded"
        remedy = "Check the internet connection. Gatepost tries again when it next needs the model."
    elif isinstance(error, DoesNotFit):
        kind, summary = "model_does_not_fit", f"The {role} does not fit in memory"
        remedy = "Choose a smaller model on the System page, or run: gatepost plan"
    else:
        kind, summary = "model_failed", f"The {role} does not work"
        remedy = "Run gatepost doctor, which checks the model's files."
    detail = f"{str(error).rstrip('.')}. {consequence}"
    return Problem(
        component="models", kind=kind, level="warning", summary=summary, detail=detail, remedy=remedy
    )


def stand_in_problem(planned: str, in_use: str, cause: str | None) -> Problem:
    return Problem(
        component="models",
        kind="model_stand_in",
        level="warning",
        summary="A smaller model is describing events",
        detail=f"{(cause or f'Model {planned} could not be used').rstrip('.')}. {in_use} is used instead.",
        remedy="Choose a model on the System page. To test this one again, run: "
        f"gatepost models use {shlex.quote(planned)}",
    )
