"""`ggtool doctor`."""

from dataclasses import asdict, fields
from typing import Annotated

import typer

from ggtool import system
from ggtool.cli.options import Json, print_json, takes_settings
from ggtool.recipe.schema import Settings


def _print_row(first: str, status: str, *lines: str | None, width: int) -> None:
    print(f"{first:<{width}}{status:<9}" + f"\n{'':<{width + 9}}".join(filter(None, lines)), flush=True)


def _examine_devices(as_json: bool) -> tuple[str, bool]:
    """Print the findings. Return the report, and whether any failed."""
    from ggtool.measure.doctor.devices import automatic_choice, findings
    from ggtool.measure.doctor.report import device_report
    from ggtool.measure.facts import machine_facts

    found = []
    for each in findings():
        found.append(each)
        if not as_json:
            _print_row(each.backend, each.status, each.device and f"{each.name}: {each.device}", each.detail, width=8)
    facts, automatic = machine_facts(), automatic_choice(found)
    if as_json:
        print_json({"devices": list(map(asdict, found)), "auto": automatic, "facts": facts})
    else:
        print(f"--backend auto is {automatic}")
    return device_report(facts | {"auto": automatic}, found), any(each.status == "failed" for each in found)


def _examine_model(settings: Settings, is_full: bool, text: str | None, as_json: bool) -> tuple[str, bool]:
    """Print the verdicts. Return the report, and whether any failed."""
    from ggtool.formats.typed_text import read_typed_file
    from ggtool.measure.doctor.examination import Examination
    from ggtool.measure.doctor.language import PASSAGES
    from ggtool.measure.doctor.report import model_report

    examination, verdicts = Examination(settings, is_full, {"text": read_typed_file(text)} if text else PASSAGES), []
    for each in examination.verdicts():
        verdicts.append(each)
        if not as_json:
            _print_row(each.check, each.status, each.summary, each.advice and f"next: {each.advice}", width=12)
    has_failed = any(each.status == "failed" for each in verdicts)
    if as_json:
        print_json({"passed": not has_failed, "checks": list(map(asdict, verdicts)), "facts": examination.facts})
    return model_report(examination.facts, verdicts, _named_paths(settings, text)), has_failed


def _named_paths(settings: Settings, text: str | None) -> list[str]:
    values = (getattr(settings, key.name) for key in fields(Settings) if key.metadata["about"].is_path)
    return [value for value in (*values, text) if isinstance(value, str)]


@takes_settings("Model", "Runtime", "Drafting", "Images", "Sampling", "Chat")
def doctor(
    settings: Settings,
    context: typer.Context,
    full: Annotated[
        bool, typer.Option("--full", help="Also check long contexts, which may take many minutes.")
    ] = False,
    text: Annotated[
        str | None, typer.Option(metavar="FILE", help="Judge the model on this text, not on the built-in ones.")
    ] = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write Markdown for a bug report. Nothing is sent anywhere.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check that a model works on this machine, or list the devices.

    With a model, it loads it as `serve` would with the same flags, so stop the server first. Without one, it checks the
    kernels of every device. It exits 1 if a check fails.

    With --json it prints `passed`, `facts` about the machine, and `checks`. Each of those has `check`, `status`,
    `summary`, `figures` and `advice`.

    Examples:
        ggtool doctor
        ggtool doctor --recipe auto --report report.md
    """
    from ggtool.formats.output import check_target, whole_or_nothing

    if not settings.model and (full or text):
        raise typer.BadParameter("they need a model", param_hint="--full and --text")
    path = system.expand_home(report) if report else None
    named = (system.expand_home(each) for each in (*_named_paths(settings, text), context.params["recipe"]) if each)
    inputs = [each for each in named if each.exists()]
    if path:
        check_target(path, 0, inputs)  # before minutes of work
    markdown, has_failed = (
        _examine_model(settings, full, text, as_json) if settings.model else _examine_devices(as_json)
    )
    if path:
        with whole_or_nothing(path, len(data := markdown.encode(errors="replace")), inputs) as file:
            file.write(data)
    if has_failed:
        raise typer.Exit(1)
