"""The texts that lint reads: given files and folders, the files that they name, and pastes."""
