"""The public functions, one for each command. They return reports and print nothing."""
