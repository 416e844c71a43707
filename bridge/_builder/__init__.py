"""Records torch calls on typed values as an fx graph."""
