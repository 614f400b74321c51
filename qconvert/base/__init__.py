"""What every layer needs: errors, limits, units, working memory and the table of storage types."""
