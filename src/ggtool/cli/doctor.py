"""`ggtool doctor`."""

from dataclasses import asdict

import typer

from ggtool.cli.options import Json, print_json


def doctor(as_json: Json = False) -> None:
    """List devices and drivers, say what is missing, and check each device's kernels. Exits 1 if any is wrong."""
    from ggtool.measure.doctor import devices as library

    found = []
    for finding in library.findings():
        found.append(finding)
        if not as_json:
            device = finding.device and f"{finding.name}: {finding.device}"
            details = f"\n{'':<17}".join(filter(None, (device, finding.detail)))
            print(f"{finding.backend:<8}{finding.status:<9}{details}", flush=True)
    if as_json:
        print_json({"devices": list(map(asdict, found)), "auto": library.automatic_choice(found)})
    else:
        print(f"--backend auto is {library.automatic_choice(found)}")
    if any(finding.status == "failed" for finding in found):
        raise typer.Exit(1)
