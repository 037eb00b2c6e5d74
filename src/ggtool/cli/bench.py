"""`ggtool bench`."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from ggtool.cli.draft_bench import REPLY_TOKENS, PromptFiles, print_comparison
from ggtool.cli.options import Json, parse_flag, print_json, takes_settings
from ggtool.recipe.schema import Settings
from ggtool.recipe.values import TYPES

if TYPE_CHECKING:
    from ggtool.measure.profile import PassTime


def _print_profile(passes: "dict[str, PassTime]") -> None:
    def rate(value: float, roof: float) -> str:
        return f"{value / 1e9:>9.1f}{value / roof:>9.0%}" if value else " " * 18

    for label, timed in passes.items():
        byte_roof, work_roof = timed.roof_bytes_per_second, timed.roof_multiply_adds_per_second
        print(f"\n{label:<21}{'ms':>10}{'share':>8}{'GB/s':>9}{'of roof':>9}{'G ops/s':>9}{'of roof':>9}")
        for name, op in timed.ops.items():
            rates = rate(op.bytes_per_second, byte_roof) + rate(op.multiply_adds_per_second, work_roof)
            print(f"  {name:<19}{op.ms:>10.2f}{op.ms / timed.ms:>8.1%}{rates}".rstrip())
        print(
            f"  {'outside native code':<19}{timed.outside_native_ms:>10.2f}{timed.outside_native_ms / timed.ms:>8.1%}"
        )
        print(f"  roofs: {byte_roof / 1e9:.1f} GB/s read, {work_roof / 1e9:.0f} G int8 multiply-adds a second")


@takes_settings("Model", "Runtime", "Drafting")
def bench(
    settings: Settings,
    prompt_tokens: Annotated[
        int, typer.Option("--prompt-tokens", "-p", min=1, max=1 << 20, help="Tokens in the timed prefill.")
    ] = 64,
    decode_tokens: Annotated[
        int | None,
        typer.Option(
            "--decode-tokens",
            "-n",
            min=1,
            max=4096,
            help=f"Tokens in each repeat. Default: 8, or {REPLY_TOKENS} with --spec.",
        ),
    ] = None,
    depth: Annotated[
        int, typer.Option("--depth", "-d", min=0, max=1 << 22, help="Further tokens to read before decoding.")
    ] = 0,
    repeats: Annotated[int, typer.Option("--repeats", "-r", min=1, max=100, help="Runs to take the median of.")] = 3,
    profile: Annotated[
        bool, typer.Option("--profile", help="Run on the CPU, and add each op's time and rates beside the hardware's.")
    ] = False,
    spec: Annotated[
        bool, typer.Option("--spec", help="Instead, compare drafters and draft lengths on whole replies.")
    ] = False,
    prompt_files: PromptFiles = None,
    temp: Annotated[str | None, typer.Option(metavar="VALUE", help="The temperature for --spec. Default: 0.")] = None,
    as_json: Json = False,
) -> None:
    """Time prefill, decoding and the verification of drafts."""
    from ggtool.measure import bench as library
    from ggtool.resolve.preparation import prepare_files

    if spec and (profile or depth):
        raise typer.BadParameter("it does not go with --profile or --depth", param_hint="--spec")
    if spec:
        settings = replace(settings, temp=parse_flag("--temp", TYPES["temp"], temp or "0"))
        return print_comparison(settings, prompt_files, decode_tokens or REPLY_TOKENS, repeats, as_json)
    if prompt_files or temp:
        raise typer.BadParameter("they need --spec", param_hint="--prompt-file and --temp")
    sizes = (prompt_tokens, decode_tokens or 8, depth, repeats)
    report = library.bench(prepare_files(settings).model, settings.engine(), *sizes, with_profile=profile)
    if as_json:
        return print_json(asdict(report))
    costs = {f"verify {rows} rows": ms for rows, ms in report.verify_ms.items() if rows > 1}
    if report.draft_ms is not None:
        costs["draft 1 token"] = report.draft_ms
    print(f"{report.model} on {report.backend}")
    print(f"{f'prefill {report.prefill_tokens}':<15}{report.prefill_tokens_per_second:>9.2f} tok/s")
    print(f"{'decode':<15}{report.decode_tokens_per_second:>9.2f} tok/s")
    for label, ms in costs.items():
        print(f"{label:<15}{ms:>9.1f} ms, {ms / report.verify_ms[1]:.2f} decode steps")
    if report.profile:
        _print_profile(report.profile)
