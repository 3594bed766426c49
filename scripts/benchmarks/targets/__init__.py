"""The jobs, measurements and table of the cohort benchmark."""
