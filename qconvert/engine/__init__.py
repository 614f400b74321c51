"""Running a plan: threads encode its tensors, and the files are checked and published."""
