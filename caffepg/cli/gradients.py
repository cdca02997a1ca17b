"""What `caffepg gradcheck` prints."""

from __future__ import annotations

from caffepg.cli.tables import aligned
from caffepg.gradcheck import Table
from caffepg.gradcheck.judges import JUDGES


def report(table: Table, losses: list[str]) -> int:
    """Returns the exit status."""
    layers = list(dict.fromkeys(layer for layer, _, _ in table))
    columns = list(dict.fromkeys((judge, path) for _, judge, path in table))
    rows, wrong = [["layer", *(f"{judge}, {path}" for judge, path in columns), ""]], []
    for layer in layers:
        cells = [table.get((layer, *column)) for column in columns]
        failing = dict.fromkeys(cell.loss for cell in cells if cell and cell.is_wrong)
        figures = [f"{cell.difference:.0e}" if cell else "-" for cell in cells]
        rows.append([layer, *figures, f"DIFFERS in {', '.join(failing)}" if failing else ""])
        if failing:
            wrong.append(layer)
    limits = {judge: f"{JUDGES[judge].tolerance:.0e} for {judge}" for judge, _ in columns}
    print(aligned(rows))
    print(f"Each figure is the largest relative difference over the losses {', '.join(losses)}.")
    print(f"The limit is {', '.join(limits.values())}.")
    if wrong:
        print(
            f"The gradients differ. Look at the backward pass of {wrong[-1]!r}, and of the layers"
        )
        print("without weights that follow it.")
    else:
        print("The gradients agree.")
    return 1 if wrong else 0
