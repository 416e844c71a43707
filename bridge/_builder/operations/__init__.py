"""Operations that several formats mean alike, recorded as calls of the vocabulary."""
