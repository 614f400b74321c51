"""What each trainer leaves in its folders, and what that means. Each fact names the source that it was read from."""
