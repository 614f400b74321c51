"""The three kinds of output, each with its planner and its guard."""
