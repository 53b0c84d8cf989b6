"""Methods for any statistic."""
