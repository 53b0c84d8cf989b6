"""Statistical models: their data, estimands and fits. No other package branches on a family."""
