"""The interface of results: display, plotting, conversion to a table, and saving."""
