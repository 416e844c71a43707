"""Goes when its last importer has."""
