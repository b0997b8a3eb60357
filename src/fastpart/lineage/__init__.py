"""Datasets, the plans behind them, their stages, and the engines that run those."""
