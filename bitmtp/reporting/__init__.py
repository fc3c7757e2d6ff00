"""A sweep of evaluations as tables, plots, a page and a W&B report."""
