# SPDX-License-Identifier: Apache-2.0
"""Each provider's measured error against its two lines, with a panel for each model."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tests.support.servers import Json

_COLOURS = {"ok": "#1a7f37", "suspect": "#c76a00", "fraud": "#cf222e"}
_GREY = "#57606a"
_LINES = {
    "suspect_above": ("suspect if the whole interval is above", "-"),
    "ok_below": ("ok if its tokens show an error below", ":"),
}
_TICKS = 0, 0.25, 1, 2, 4


def save_picture(board: dict[tuple[str, str], Json], path: Path) -> None:
    """`board` has each model's and provider's entry in /api/providers."""
    models, names = ([*dict.fromkeys(own)] for own in zip(*board, strict=True))
    figure = Figure(figsize=(10, 1.3 + 0.36 * len(names)), layout="constrained")
    (panels,) = figure.subplots(1, len(models), sharey=True, squeeze=False)
    for axes, model in zip(panels, models, strict=True):
        axes.set_xscale("function", functions=(np.sqrt, np.square))
        axes.set(xlim=(0, 6), ylim=(len(names) - 0.5, -0.5), title=model)
        axes.set_xticks(_TICKS, map(str, _TICKS))
        axes.set_yticks(range(len(names)), names)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
        for place, name in enumerate(names):
            _draw(axes, place, board.get((model, name)))
    keys = [Line2D([], [], c=_GREY, label=text, ls=s) for text, s in _LINES.values()]
    figure.legend(handles=keys, loc="outside upper right", ncols=2, frameon=False)
    label = "Error against the reference, in nats. A star marks a simulated fault."
    figure.supxlabel(label, fontsize="medium")
    figure.savefig(path, dpi=150)


def _draw(axes: Axes, place: int, entry: Json | None) -> None:
    state = entry["state"] if entry else "not run"
    colour = _COLOURS.get(state, _GREY)
    beside = axes.get_yaxis_transform()
    axes.text(1.02, place, state, c=colour, va="center", transform=beside)
    if not (entry and (error := entry["error_nats"])):
        return
    # A finding makes a provider suspect, however small its error.
    if real := [each["kind"] for each in entry["findings"] if each["is_real"]]:
        words = real[0].replace("_", " ")
        axes.text(
            0.99, place, words, c=colour, ha="right", va="center", transform=beside
        )
    for key, (_, style) in _LINES.items():
        at = entry["errors"][0]["lines"][key]
        axes.plot((at, at), (place - 0.5, place + 0.5), style, c=_GREY, lw=1)
    axes.hlines(place, error["low"], error["high"], colour, lw=3)
    axes.plot(error["estimate"], place, "o", c=colour, clip_on=False)
