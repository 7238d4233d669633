"""Results as terminal text, plots and HTML pages. Nothing here knows a task."""
