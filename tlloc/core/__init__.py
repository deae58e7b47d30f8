"""What every layer shares: errors, protocols, files and the interface of a result."""
