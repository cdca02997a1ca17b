"""Shows a run to a person, as progress lines, plots and video."""
