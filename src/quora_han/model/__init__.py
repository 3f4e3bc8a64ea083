"""The networks and the linear model."""
