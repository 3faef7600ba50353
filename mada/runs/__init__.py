"""The run directory, its file formats and their migrations; prediction and export from a finished run."""
