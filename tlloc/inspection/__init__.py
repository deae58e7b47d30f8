"""One unit's page."""
