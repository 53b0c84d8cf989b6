"""The fits, priors and stress-test worlds of any statistic."""
