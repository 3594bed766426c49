"""Reports of runs and sweeps: terminal tables, HTML pages, figures, CSV files and events."""
