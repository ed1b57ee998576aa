"""The user's own data sets, made to keep the promises that the built-in ones keep."""
