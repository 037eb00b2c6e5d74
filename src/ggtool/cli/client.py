"""The options of commands that can use a running server, and the choice between that and loading a model."""

import functools
import inspect
import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ggtool import system
from ggtool.cli.options import Command, given_keys, takes_settings
from ggtool.recipe.schema import Settings, flag_of
from ggtool.recipe.setting import Group

if TYPE_CHECKING:
    from ggtool.chat.model import Json, Model
    from ggtool.chat.server_link import ServerLink

log = logging.getLogger(__name__)

_URL_VARIABLE, _DEFAULT_URL = "GGTOOL_URL", f"http://{Settings.host}:{Settings.port}"
_USE_SERVER = typer.Option(
    "--url",
    metavar="URL",
    help=f"Use this running server, and load nothing. MODEL is then one of its names. Default: ${_URL_VARIABLE}.",
)
ServerUrl = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help=f"The server. Default: ${_URL_VARIABLE}, or else {_DEFAULT_URL}."),
]
Key = Annotated[
    str | None,
    typer.Option(
        "--api-key", metavar="KEY", help="The server's key. Default: $GGTOOL_API_KEY, which other users cannot see."
    ),
]
SystemPrompt = Annotated[
    str, typer.Option("--system", "--system-prompt", "-sys", metavar="TEXT", help="A system prompt.")
]


def link_to(url: str | None, key: str | None) -> "ServerLink":
    from ggtool.chat.server_link import ServerLink

    key = os.environ.get("GGTOOL_API_KEY") if key is None else key
    return ServerLink(url or os.environ.get(_URL_VARIABLE) or _DEFAULT_URL, key)


@dataclass(frozen=True)
class Source:
    """Where a command's replies come from."""

    settings: Settings
    given: Collection[str]  # the settings that a flag or a variable gave
    link: "ServerLink | None"  # None loads the model here
    name: str | None  # MODEL, as it was typed

    @property
    def request_fields(self) -> "Json":
        from ggtool.chat.request_fields import request_fields

        return request_fields(self.settings, self.given)

    def open(self, patience_seconds: float = 0) -> "Model":
        if self.link:
            from ggtool.chat.served_model import ServedModel

            return ServedModel(self.link, self.name, self.request_fields, patience_seconds)
        from ggtool.chat.local_model import LocalModel
        from ggtool.resolve.loaded_model import load_model
        from ggtool.resolve.resolved import resolve

        return LocalModel(load_model(resolve(self.settings)))


def _is_loadable(name: str) -> bool:
    """Whether MODEL names something to load, rather than one of the models of a server's folder."""
    from ggtool.hub.published import PUBLISHED

    is_path = Path(name).name != name or name.lower().endswith(".gguf") or system.expand_home(name).exists()
    return is_path or name.lower() in PUBLISHED


def _uses_server(url: str | None, name: str | None, arguments: dict[str, Any]) -> bool:
    """A model or recipe on the command line wins over the variable, as any flag does."""
    if url is not None or not os.environ.get(_URL_VARIABLE):
        return bool(url)
    if local := arguments["recipe"] or arguments["hf_repo"] or (name and _is_loadable(name) and name):
        log.info("%s is not used, since %s is named; to ask the server, pass --url", _URL_VARIABLE, local)
    return not local


def _refuse_loading_flags(arguments: dict[str, Any], also_taken: Collection[str], cause: str) -> None:
    from ggtool.chat.request_fields import REQUEST_KEYS

    loading = {*vars(Settings()), "recipe", "hf_repo"} - {*REQUEST_KEYS, *also_taken, "model"}
    if flags := [flag_of(key) for key, value in arguments.items() if key in loading and value not in (None, (), [])]:
        problem = f"with {cause} nothing is loaded here; give such flags to `ggtool serve`"
        raise typer.BadParameter(problem, param_hint=", ".join(flags))


def takes_model(*groups: Group, also_for_server: Collection[str] = ()) -> Callable[[Command], Command]:
    """Like `takes_settings`, with `--url` and `--api-key` too. The command's first argument is a `Source`."""

    def decorate(command: Command) -> Command:
        @takes_settings(*groups)
        @functools.wraps(command)
        def with_settings(settings: Settings, source: Callable[[Settings], Source], **arguments: Any) -> None:
            from ggtool.recipe.files import with_grammar_read

            command(source(with_grammar_read(settings)), **arguments)

        @functools.wraps(with_settings)
        def run(context: typer.Context, url: str | None, key: str | None, **arguments: Any) -> None:
            name, link = arguments["first"] or arguments["model"], None
            if _uses_server(url, name, arguments):
                _refuse_loading_flags(arguments, also_for_server, "--url" if url else _URL_VARIABLE)
                link = link_to(url, key)
            elif key is not None:
                raise typer.BadParameter("it goes with --url", param_hint="--api-key")
            source = functools.partial(Source, given=given_keys(context), link=link, name=name)
            with_settings(source=source, **arguments)

        parameters = list(inspect.signature(with_settings).parameters.values())
        at = [each.name for each in parameters].index("recipe")
        parameters[at:at] = (
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in (("context", typer.Context), ("url", Annotated[str | None, _USE_SERVER]), ("key", Key))
        )
        vars(run)["__signature__"] = inspect.Signature(parameters)
        return run

    return decorate
